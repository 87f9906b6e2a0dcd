"""The Slurm backend, as the command sees it."""

import os
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrate.backends import sizes
from orchestrate.backends.protocol import Backend, Sizing, Submission, WarmStart
from orchestrate.backends.slurm import ends, nodes, reasons, scheduler
from orchestrate.backends.slurm.packing import members, room
from orchestrate.backends.slurm.pool import Member, Pool
from orchestrate.runs import heartbeats, starts, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job, Size, State, Verdict
from orchestrate.runs.settings import Settings
from orchestrate.runs.status import JobStatus
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

if TYPE_CHECKING:
    from orchestrate.backends.slurm.feeder import Feeder


class SlurmBackend(Backend):
    """`submit` is imported late, because submitit would slow `status` down."""

    name = "slurm"
    _feeder: "Feeder | None" = None

    def prepare(self, likely: WarmStart | None) -> None:
        scheduler.require()

    def why_cold(self, job: Job) -> str | None:
        return None if room.is_packed(job) or room.has_use_for_keepers(job) else starts.UNSHARED

    def size(self, settings: Settings, sizing: Sizing) -> tuple[Size, str | None]:
        if not settings.use_srun:
            raise Refused("hydra.launcher.use_srun is false, but every task is started by srun. Set it to true.")
        size = sizing.before or sizes.as_asked(settings)
        sizes.require_even_division(size)
        return sizes.with_services(size, settings)

    def preview(self, run: RunFolder, jobs: list[Job]) -> list[str]:
        from orchestrate.backends.slurm import submit

        return submit.preview(run, jobs)

    def check(self, run: RunFolder, jobs: list[Job]) -> None:
        from orchestrate.backends.slurm import submit

        submit.check(run, jobs)

    def own(self, run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
        from orchestrate.backends.slurm.packing.submit import with_pools

        here = scheduler.cluster_name()
        me = ProcessId.own()
        jobs = [replace(scheduler.with_its_cluster(job), owner=me, user=os.getuid()) for job in jobs]
        return with_pools(run, [replace(job, cluster=scheduler.place_of(job).cluster or here) for job in jobs], package)

    def submit(self, run: RunFolder, jobs: list[Job], package: Path) -> Submission:
        from orchestrate.backends.slurm import submit

        return submit.submit(run, jobs, package)

    def submit_more(self, run: RunFolder, waiting: list[Job], package: Path) -> bool:
        from orchestrate.backends.slurm.feeder import Feeder

        self._feeder = self._feeder or Feeder()
        return self._feeder.submit_some(run, waiting, package)

    def slots(self, job: Job) -> int:
        """Unless told otherwise, a search fills one allocation."""
        if room.is_packed(job) and job.settings.array_parallelism == Settings.array_parallelism:
            return room.slots(job)
        return super().slots(job)

    def time_limit_min(self, job: Job) -> float | None:
        if room.is_packed(job) and room.job_limit_s(job) is None:
            return scheduler.minutes_of(room.allocation_for(job))
        return scheduler.minutes_of(job)

    def state(self, run: RunFolder, live: Sequence[JobStatus]) -> list[JobStatus]:
        return [found for place, some in _by_place(live).items() for found in self._state_at(place, run, some)]

    def _state_at(self, place: scheduler.Place, run: RunFolder, live: list[JobStatus]) -> list[JobStatus]:
        live = [_with_id(each) for each in live]
        pools = {name: Pool(run, name).members() for name in {each.job.pool for each in live} if name}
        everyone = [member for pool in pools.values() for member in pool]
        ids = {member.id for member in everyone} | {each.job.handle or members.holder(each) for each in live}
        try:
            queue = members.with_known_ends(scheduler.states(list(filter(None, ids)), place), everyone)
        except scheduler.Unreachable as problem:
            return [replace(each, reason=str(problem)) for each in live]
        found = [_checked(run, each, queue, pools) for each in live]
        if not any(each.verdict for each in found):
            return found
        here = scheduler.cluster_name()
        time.sleep(ends.LATE_RECORD_S)
        unlisted = dict.fromkeys(queue, scheduler.Entry())
        return [_checked(run, each, unlisted if _is_elsewhere(each.job, here) else queue, pools) for each in live]

    def command_on(self, found: JobStatus, node: str) -> list[str]:
        assert found.attempt
        return scheduler.command_on(found.attempt.handle or found.attempt.id, node)

    def learn_from(self, run: RunFolder, job: Job, verdict: Verdict) -> Verdict:
        if verdict.blames_host and verdict.failure and verdict.failure.host:
            return replace(verdict, note=nodes.exclude(run, job, verdict.failure.host)[1])
        return verdict

    def cancel(self, run: RunFolder, live: Sequence[JobStatus]) -> None:
        """On another cluster the same id is another job. There, the request in the run folder has to do."""
        here = scheduler.cluster_name()
        try:
            for place, some in _by_place(live).items():
                _cancel_at(place, run, [each.job for each in some if not _is_elsewhere(each.job, here)])
        except scheduler.Unreachable as problem:
            raise Refused(f"could not cancel: {problem}. Try again from a login node.") from None


def _is_elsewhere(job: Job, cluster: str | None) -> bool:
    """Return whether our questions about the job go to another cluster than its own."""
    return bool(job.cluster and cluster and job.cluster != cluster and not scheduler.place_of(job).cluster)


def _by_place(live: Sequence[JobStatus]) -> dict[scheduler.Place, list[JobStatus]]:
    groups = defaultdict(list)
    for each in live:
        groups[scheduler.place_of(each.job)].append(each)
    return groups


def _cancel_at(place: scheduler.Place, run: RunFolder, jobs: list[Job]) -> None:
    scheduler.cancel([job.handle for job in jobs if job.handle], place)
    for pool in (Pool(run, name) for name in {job.pool for job in jobs} if name):
        work = pool.work().without({job.number for job in jobs})
        entries = scheduler.states([member.id for member in pool.members() if not member.end], place)
        members.withdraw_spare(pool, work, entries, place)
        if not (work.waiting or work.running):  # One that Slurm is preempting would come back, and find nothing to do.
            scheduler.cancel([id for id, entry in entries.items() if entry.state == "COMPLETING"], place)


def _with_id(found: JobStatus) -> JobStatus:
    """The submitter may have been killed before it noted the id. Then the job's own record has it."""
    if found.job.handle or found.job.pool or found.attempt is None:
        return found
    return replace(found, job=found.job.with_handle(found.attempt.id))


def _checked(
    run: RunFolder, found: JobStatus, queue: dict[str, scheduler.Entry], pools: dict[str, list[Member]]
) -> JobStatus:
    if found.job.pool:
        return members.checked(run, found, pools[found.job.pool], queue)
    if found.job.handle is None:
        if found.job.owner and heartbeats.is_alive(run, found.job.owner):
            return replace(found, reason="it has yet to be submitted")
        return status.ended(found, status.NEVER_SUBMITTED)
    entry = queue[found.job.handle]
    if not entry.state:
        return status.unseen(found, f"Slurm does not list job {found.job.handle} here")
    if entry.ended:
        return status.ended(found, ends.verdict_of(run, found, found.job.handle, entry))
    if entry.state == "RUNNING" or (entry.state == "COMPLETING" and found.state is State.RUNNING):
        return found
    state = State.PENDING if entry.state == "PENDING" else found.state
    return replace(found, state=state, reason=reasons.of(replace(found, state=state), entry))
