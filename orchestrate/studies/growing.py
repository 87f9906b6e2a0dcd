"""`--into`: tells a run's own points from new ones, and says what it has made of each."""

import itertools
import os
import re
from collections import defaultdict
from dataclasses import replace

from orchestrate.backends import control
from orchestrate.launch import claim
from orchestrate.launch.compose import Inheritance, Planned
from orchestrate.runs import identity, parentage, upgrade
from orchestrate.runs.folder import JOB_ID, RunFolder
from orchestrate.runs.records import Identity, Job, ParentVersion, State
from orchestrate.runs.status import JobStatus
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered

_SKIPPED = "skipped, as completed"
_LIVE = "skipped, as live already"
_RESUMED = "resumed"
_ADDED = "added"
_MOVED = "taken over from the queue of another host"
_MOST_NOTES = 3


class Growth:
    """Make it only after `claim.join`, so that no other command changes the run meanwhile."""

    def __init__(self, run: RunFolder, statuses: list[JobStatus], runs_here: bool) -> None:
        self._run = run
        self._statuses = statuses
        self._runs_here = runs_here
        self._cwd = os.getcwd()
        by_worth = sorted(statuses, key=lambda each: (each.state is State.COMPLETED, each.verdict is None))
        jobs = [(run.job(each.job.number) if each.is_damaged else each.job, each) for each in by_worth]
        self._known: dict[str, list[tuple[Job, JobStatus]]] = defaultdict(list)
        for job, each in jobs:
            self._known[_key(identity.to_compare(run, job), job.parent)].append((job, each))
        self._differences: dict[str, None] = {}  # Why jobs with an earlier one's config are added all the same.
        self._new_numbers = itertools.count(len(self._statuses))
        self._seen: set[str] = set()
        self._fates: dict[str, list[int]] = defaultdict(list)

    def number_for(self, point: Identity, inheritance: Inheritance) -> int | None:
        if (key := _key(point, inheritance.parent_dir)) in self._seen:
            return None
        self._seen.add(key)
        if (found := self._same_job(key, inheritance.parent_version)) is None:
            self._fates[_ADDED].append(number := next(self._new_numbers))
            return number
        if found.verdict and found.state is not State.COMPLETED:
            self._fates[_RESUMED].append(found.job.number)
            return found.job.number
        if self._runs_here and found.job.trial is None and control.can_move_here(found):
            self._fates[_MOVED].append(found.job.number)
            return found.job.number
        self._fates[_SKIPPED if found.verdict else _LIVE].append(found.job.number)
        return None

    def _same_job(self, key: str, parent: ParentVersion | None) -> JobStatus | None:
        """A job with the same config is another if its relative paths, or its parent's folder, lead to other files."""
        differences = []
        for job, status in reversed(self._known.get(key, [])):
            cwd = self._run.launch(job.launch).program().cwd
            if os.path.isdir(cwd) and not os.path.samefile(cwd, self._cwd):  # Otherwise the project may have moved.
                differences.append(f"job {job.number} was launched from {cwd}")
            elif parent and _has_run_again(parent, self._run, job):
                differences.append(f"the parent of job {job.number} has run again since")
            else:
                return status
        self._differences |= dict.fromkeys(differences[:1])
        return None

    def fitted(self, planned: list[Planned]) -> list[Planned]:
        """Return the jobs with the places that they have had. Refuse a new one whose folder is taken."""
        earlier = {each.job.number: each.job for each in self._statuses}
        taken = {job.dir for job in earlier.values() if JOB_ID not in job.dir}
        for job in (each.job for each in planned if each.job.number not in earlier):
            if job.dir in taken or claim.holds_files(self._run.path / job.dir):
                raise Refused(
                    f"job {job.number} would take over the files in {self._run}/{job.dir}. "
                    "Move them away, or give a hydra.sweep.subdir that differs for every job."
                )
        return [replace(each, job=_as_before(each.job, earlier.get(each.job.number))) for each in planned]

    def without_those_begun(self, planned: list[Planned]) -> list[Planned]:
        """Withdraw the jobs that wait on another host, and leave out any that has begun there meanwhile."""
        moving = (self._statuses[number] for number in self._fates.get(_MOVED, ()))
        begun = {each.job.number for each in moving if not control.move_here(self._run, each)}
        return [each for each in planned if each.job.number not in begun]

    def notes(self, planned: list[Planned], is_dry_run: bool) -> list[str]:
        notes = []
        for fate, numbers in sorted(self._fates.items(), reverse=True):
            is_only_planned = is_dry_run and fate not in (_SKIPPED, _LIVE)
            notes.append(f"{numbered('job', numbers)} {'would be ' if is_only_planned else ''}{fate}")
        notes += [f"{difference}, so its config is run again" for difference in list(self._differences)[:_MOST_NOTES]]
        if _SKIPPED in self._fates and (names := sorted(set(re.findall(r"oc\.env: *(\w+)", "".join(self._seen))))):
            notes.append(f"warning: the config reads {', '.join(names)} from the environment, which is not compared")
        shared = set.intersection(*(set(each.job.overrides) for each in self._statuses))
        for job in (each.job for each in planned if each.job.number in self._fates.get(_ADDED, ())):
            if lacking := sorted(o for o in shared if key_of(o) not in map(key_of, job.overrides)):
                notes.append(f"warning: the run's earlier jobs have {' '.join(lacking)}, and the new ones do not")
        return notes


def _key(point: Identity, parent: str | None) -> str:
    """A job can read its parent's files, so only one with the same parent can be the same job."""
    return identity.key(point) + (parent or "")


def _has_run_again(parent: ParentVersion, run: RunFolder, child: Job) -> bool:
    if child.parent_version:
        return not parentage.is_same(child.parent_version, parent)
    return upgrade.parent_has_run_since(RunFolder(parent.run), parent, run, child)


def _as_before(job: Job, earlier: Job | None) -> Job:
    """A job that resumes keeps its threads too, as its results depend on them."""
    if earlier is None:
        return job
    is_same_size = (job.size.ranks, job.size.nodes) == (earlier.size.ranks, earlier.size.nodes)
    is_same_size &= job.backend == earlier.backend
    size = replace(job.size, cores_per_task=earlier.size.cores_per_task) if is_same_size else job.size
    kept = replace(earlier.with_handle(None), use_snapshot=True, size=size, env_changes={})
    return replace(
        kept, backend=job.backend, settings=job.settings, env=job.env, late_env=job.late_env, typed=job.typed
    )
