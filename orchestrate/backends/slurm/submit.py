"""Has Slurm check jobs, and submits them: as arrays or packed, at once or as the site's limit makes room."""

import contextlib
import functools
import os
import re
from pathlib import Path

from submitit.core.utils import FailedJobError

from orchestrate.backends.protocol import Submission
from orchestrate.backends.slurm import arrays, ends, options, scheduler
from orchestrate.backends.slurm.packing import room
from orchestrate.backends.slurm.packing import submit as packing
from orchestrate.backends.submitit_job import QueuedJob
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered


def preview(run: RunFolder, jobs: list[Job]) -> list[str]:
    _require_plain_path(run)
    packed, plain = _divided(jobs)
    texts = [
        f"The batch script for {len(group)} job(s), from job {group[0].number} on:\n{arrays.script(run, group[0])}"
        for group in arrays.by_resources(plain)
    ]
    return texts + (packing.preview(run, packed) if packed else [])


def check(run: RunFolder, jobs: list[Job]) -> None:
    """Slurm accepts some requests that can never run. `--test-only` refuses them."""
    scheduler.require()
    _require_plain_path(run)
    jobs = list(map(scheduler.with_its_cluster, jobs))
    if len({scheduler.place_of(job).cluster for job in jobs}) > 1:
        raise Refused("one launch goes to one cluster. Launch once for each, and give the later ones --into.")
    packed, plain = _divided(jobs)
    for job, *_ in arrays.by_resources(plain):
        try:
            _test(run, job, arrays.script(run, job))
        except Refused as refusal:
            size = job.size
            if (size.all_nodes, size.most_gpus) == (size.nodes, size.gpus_per_node):
                raise
            raise Refused(
                f"{refusal}\nWith its services, the job needs {size.all_nodes} node(s) with {size.most_gpus} GPU(s) "
                "each. See hydra.launcher.services.NAME.gpus and .nodes."
            ) from None
    for job, *_ in packing.kinds(packed):
        try:
            _test(run, room.allocation_for(job), packing.script(run, job))
        except Refused as refusal:
            raise Refused(
                f"{refusal}\nThese jobs are packed. An allocation is one node, with {room.describe(job)}. "
                "If that is too much, lower hydra.launcher.pack or .pack_timeout_min."
            ) from None


def _divided(jobs: list[Job]) -> tuple[list[Job], list[Job]]:
    """Return the jobs that are packed, and the others."""
    return [job for job in jobs if room.is_packed(job)], [job for job in jobs if not room.is_packed(job)]


def _require_plain_path(run: RunFolder) -> None:
    if re.search(r"[%\\\x00-\x1f]", str(run.path)):
        raise Refused(
            f"Slurm cannot write to a path with %, a backslash or a line break in it: {str(run.path)!r}. "
            "Choose another --name or hydra.sweep.dir."
        )


def _test(run: RunFolder, job: Job, script: str) -> None:
    ends.require_folders(job)
    ask = functools.partial(
        scheduler.ask, "sbatch", "--test-only", stdin=script, timeout=90, env=options.environment(job)
    )
    try:
        if run.job_numbers() or files.is_listed(run.stage_record):
            scheduler.once_it_answers(ask)
        else:  # A new launch has its user at hand, and nothing to lose.
            ask()
    except scheduler.Unreachable as problem:
        if not _can_run_later(job, str(problem)):
            raise options.refusal(str(problem)) from None


def _can_run_later(job: Job, complaint: str) -> bool:
    """`--test-only` has the same words for a request that no node fits, and for one whose nodes are out just now."""
    if options.submit_limit(complaint) or re.search(
        "Required node not available|reservation not usable now", complaint
    ):
        return True
    is_reserved = job.settings.additional_parameters.get("reservation") or os.environ.get("SBATCH_RESERVATION")
    if is_reserved and "Invalid time specified" in complaint:  # Slurm's words for one that has not begun.
        return True
    if "node configuration is not available" not in complaint:
        return False
    known = scheduler.nodes(scheduler.partition_of(job), scheduler.place_of(job))
    fitting = [node for node in known.values() if node.fits(job.size)]
    return len(fitting) >= job.size.all_nodes and not all(node.in_service for node in fitting)


def submit(run: RunFolder, jobs: list[Job], package: Path) -> Submission:
    """Submit all or nothing, except that jobs beyond the site's limit on submitted jobs are left for `submit_more`."""
    packed, plain = _divided(jobs)
    array_ids: list[str] = []
    allocations: list[str] = []
    try:
        taken = arrays.submit_all(run, plain, package, array_ids) if plain else []
        placed = packing.submit(run, packed, package, allocations) if packed else []
    except BaseException as error:
        with contextlib.suppress(scheduler.Silent):  # The error that has led here says so already.
            scheduler.cancel(array_ids + allocations, scheduler.place_of(jobs[0]))
        if isinstance(error, FailedJobError):
            raise options.refusal(str(error)) from None
        raise
    notes = [f"{_numbers(taken)} submitted as Slurm job {', '.join(array_ids)}"] if taken else []
    if allocations:
        notes.append(
            f"{_numbers(placed)} packed into {len(allocations)} allocation(s): Slurm job {', '.join(allocations)}"
        )
    done = {job.number: job for job in taken + placed}
    if left := [job for job in jobs if job.number not in done]:
        notes.append(f"{_numbers(left)} will be submitted from this host as the site's limit makes room")
    handles = [QueuedJob(run.path, str(job.number)) for job in jobs]  # submitit's own know nothing of our attempts.
    return Submission([done.get(job.number, job) for job in jobs], "\n".join(notes), handles, unsubmitted=left)


def _numbers(jobs: list[Job]) -> str:
    return numbered("job", [job.number for job in jobs])
