"""Sorts packed jobs into pools, and submits as many allocations as each pool needs."""

import hashlib
import json
import os
import sys
from collections import defaultdict
from dataclasses import dataclass, replace
from pathlib import Path

from submitit.core.utils import FailedJobError

from orchestrate.backends.slurm import options, scheduler
from orchestrate.backends.slurm.executor import Executor
from orchestrate.backends.slurm.packing import room
from orchestrate.backends.slurm.pool import Member, Pool
from orchestrate.job.patches import submitit_hooks
from orchestrate.runs import ledger
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import processes, system

_SET_BY_SHELLS = ("_", "OLDPWD", "SHLVL")


@dataclass(frozen=True)
class _Share:
    """One pool's part of a submission."""

    jobs: list[Job]
    slots: list[int]  # Slots per allocation: `[4, 4, 2]` is three allocations.
    after: int | None  # The index of a share to wait for, where there are more pools than may run together.


def with_pools(run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
    """A job inherits its allocation's environment, so jobs that were submitted under different ones never share."""
    variables = {name: value for name, value in os.environ.items() if name not in _SET_BY_SHELLS}
    shared = [sorted(variables.items()), os.getcwd(), sys.executable, str(package)]
    pools: dict[int, str] = {}
    for group in kinds([replace(job, pool=None) for job in jobs if room.is_packed(job)]):
        for launch, job in {job.launch: job for job in group}.items():
            facts = json.dumps([*shared, job.cluster, _kind(job), run.launch(launch).program().target])
            name = hashlib.sha256(facts.encode()).hexdigest()[:16]
            pools |= {each.number: name for each in group if each.launch == launch}
    return [replace(job, pool=pools.get(job.number)) for job in jobs]


def kinds(jobs: list[Job]) -> list[list[Job]]:
    """Return the jobs in groups that can share an allocation."""
    groups = defaultdict(list)
    for job in jobs:
        room.require_packable(job, os.environ)
        groups[job.pool or _kind(job)].append(job)
    return list(groups.values())


def script(run: RunFolder, job: Job) -> str:
    return submitit_hooks.batch_script(_executor(run, job, room.slots(job), system.PACKAGE))


def preview(run: RunFolder, jobs: list[Job]) -> list[str]:
    texts = []
    for share in _shares(jobs):
        each = _lacking(share.slots, [], len(share.jobs))
        first, last = (room.with_slots(share.jobs[0], slots) for slots in (each[0], each[-1]))
        smaller = f", but the last has {room.describe(last)}" if each[-1] != each[0] else ""
        texts.append(
            f"{len(each)} allocation(s) for {len(share.jobs)} job(s), from job {first.number} on. "
            f"Each has {room.describe(first)}{smaller}. Their batch script:\n{script(run, first)}"
        )
    return texts


def submit(run: RunFolder, jobs: list[Job], package: Path, made: list[str]) -> list[Job]:
    """Add each new allocation to `made`. Return the jobs, less those for which the site's limit admits none yet."""
    placed: list[Job] = []
    last_ids: list[str | None] = []
    for share in _shares(jobs):
        after = None if share.after is None else last_ids[share.after]
        last_ids.append(_supply(run, share, package, after, made))
        if last_ids[-1]:
            placed += [job.with_handle(None) for job in share.jobs]
    ledger.note_handle(run, placed)
    return placed


def _supply(run: RunFolder, share: _Share, package: Path, after: str | None, made: list[str]) -> str | None:
    """Add the jobs to their pool, and then the allocations that it lacks. Return the latest, if it has any.

    An allocation notes its end before it looks for jobs a last time. So either it sees these, or we see that note.
    """
    pool = Pool(run, str(share.jobs[0].pool))
    pool.add(share.jobs)
    live = _live(pool, scheduler.place_of(share.jobs[0]))
    work = pool.work()
    ids = [member.id for member in live]
    for slots in _lacking(share.slots, live, len(work.waiting) + len(work.running)):
        executor = _executor(run, share.jobs[0], slots, package)
        if after:
            executor.start_after(after)
        try:
            (id,) = executor.submit_calls([os.getpid])  # submitit wants a call. The pool's role does not make it.
        except FailedJobError as error:
            if options.submit_limit(str(error)):
                break
            raise
        made.append(id)
        pool.enrol(id, slots)
        ids.append(id)
    return ids[-1] if ids else None


def _live(pool: Pool, place: scheduler.Place) -> list[Member]:
    members = [member for member in pool.members() if not member.end]
    try:
        entries = scheduler.states([member.id for member in members], place)
    except scheduler.Unreachable:
        return members
    going = ("", "COMPLETING")  # One that is being cancelled looks like one that is being requeued.
    return [member for member in members if entries[member.id].state not in going and not entries[member.id].ended]


def _lacking(allowed: list[int], live: list[Member], jobs: int) -> list[int]:
    """Return the slots of each further allocation that so many jobs can use, within what is allowed."""
    have = sum(member.slots for member in live)
    lacking = []
    while have < min(jobs, sum(allowed)):
        lacking.append(min(allowed[0], sum(allowed) - have))
        have += lacking[-1]
    return lacking


def _shares(jobs: list[Job]) -> list[_Share]:
    """Divide `array_parallelism` into lanes of one allocation each, and deal those out among the pools."""
    groups = kinds(jobs)
    allowance = jobs[0].settings.array_parallelism
    widths = [room.slots(group[0]) for group in groups]
    lanes = [min(max(widths), allowance - start) for start in range(0, allowance, max(widths))]
    shares = []
    for index, (group, width) in enumerate(zip(groups, widths, strict=True)):
        own = lanes[index % len(lanes) :: len(groups)]
        after = index - len(lanes) if index >= len(lanes) else None
        shares.append(_Share(group, [min(width, slots) for slots in own], after))
    return shares


def _executor(run: RunFolder, job: Job, slots: int, package: Path) -> Executor:
    command = processes.engine_command("pool", run.path, job.pool or "POOL", slots, package=package)
    return Executor(run, room.allocation_for(room.with_slots(job, slots)), command)


def _kind(job: Job) -> str:
    settings = job.settings
    asked = options.parameters(room.allocation_for(job), job.settings.exclude)
    asked = {key: value for key, value in asked.items() if key not in ("job_name", "comment")}
    is_cold = bool(settings.wrapper or settings.python or not settings.warm_start)
    each = [job.size.tasks_per_node, job.size.gpus_per_node, settings.jobs_per_gpu, room.job_limit_s(job), is_cold]
    if job.size.service_gpus:
        each.append(job.size.service_gpus)
    return json.dumps([asked, each, settings.submitit_folder])
