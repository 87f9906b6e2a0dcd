"""Decides which of a job's earlier metrics still count once it has run again: after it completed, or with other code.

The supervisor notes each such rerun beside the metrics. No row is ever removed from their files.
"""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from orchestrate.runs import files
from orchestrate.runs.folder import OF_THE_RUN, AttemptFolder, LaunchFolder, RunFolder, real
from orchestrate.runs.outputs import Outputs
from orchestrate.runs.records import Job, Provenance, State
from orchestrate.runs.splicing import Row, attempt_of
from orchestrate.util.errors import Refused

RESUMED = "resumed"  # A row with this key says that its attempt has loaded a checkpoint of the job's.


@dataclass(frozen=True)
class Rerun:
    attempt: int
    follows_completion: bool
    has_new_code: bool
    had_files: bool  # The job's folder held files that a program could resume from.

    @property
    def is_new_work(self) -> bool:
        """Return whether it is known from the start that the attempt continues no unfinished work."""
        return self.follows_completion or not self.had_files


@dataclass
class Cut:
    """What reruns have taken out of a job's metrics."""

    first_attempt: int = 0  # Nothing of an attempt before this one counts.
    first_without_step: dict[str, int] = field(default_factory=dict)  # The same, for a metric's values without a step.
    may_mix_code: bool = False  # Values of other code are kept, although nothing proves that the job has resumed.

    def apply(self, row: Row) -> Row:
        attempt = attempt_of(row)
        if attempt < self.first_attempt:
            return row | {"metrics": {}}
        if row["step"] is not None:
            return row
        kept = {k: v for k, v in row["metrics"].items() if attempt >= self.first_without_step.get(k, 0)}
        return row | {"metrics": kept}


def note(run: RunFolder, job: Job, attempt: int, earlier: Sequence[AttemptFolder], job_dir: Path) -> None:
    """Record a rerun, if the attempt that is about to start is one."""
    started = [folder for folder in earlier if folder.has_started()]
    if not started or started[-1].number >= job.first_attempt:
        return
    verdict = started[-1].verdict()
    follows_completion = verdict is not None and verdict.state is State.COMPLETED
    has_new_code = _has_new_code(run, job, started[-1])
    if follows_completion or has_new_code:
        rerun = Rerun(attempt, follows_completion, has_new_code, _holds_program_files(job_dir))
        files.try_write(run.metrics(job.number) / f"rerun-{attempt}.json", rerun)


def recorded(folder: Path) -> list[Rerun]:
    """Return the reruns in a job's folder of metrics, oldest first."""
    found = [files.read_if_whole(Rerun, folder / name) for name in files.listing(folder, r"rerun-[0-9]+\.json")]
    return sorted(filter(None, found), key=lambda rerun: rerun.attempt)


def _has_new_code(run: RunFolder, job: Job, last: AttemptFolder) -> bool:
    with contextlib.suppress(Refused, OSError):  # Without its records, the code is not known to be the same.
        before = _submission_of(run, last)
        launch = run.launch(job.launch)
        if before.launch != job.launch:
            return _differ(run.launch(before.launch), launch)
        if run.copies_for(job):
            return not before.use_snapshot
        attempt = last.read()  # The job has no snapshot, and runs the files as they are now.
        paths = [Path(launch.program().target), *_sources(launch).values()]
        return attempt is None or any(path.is_file() and path.stat().st_ctime > attempt.started for path in paths)
    return True


def _submission_of(run: RunFolder, attempt: AttemptFolder) -> Job:
    names = files.listing(run.submissions_folder, rf"{attempt.job}\.[0-9]+\.json")
    first_attempts = [int(name.split(".")[1]) for name in names]
    earlier = [number for number in first_attempts if number <= attempt.number]
    if not earlier:
        return run.job(attempt.job)
    return run.submitted(attempt.job, max(earlier))


def _provenance(launch: LaunchFolder) -> Provenance:
    return files.read_if_whole(Provenance, launch.provenance) or Provenance({}, {})


def _differ(earlier: LaunchFolder, launch: LaunchFolder) -> bool:
    old = _provenance(earlier)
    new = _provenance(launch)
    shared = old.files.keys() & _sources(launch).keys()
    return not shared or old.packages != new.packages or any(old.files[name] != new.files[name] for name in shared)


def _sources(launch: LaunchFolder) -> dict[str, Path]:
    """Return the project's files that a launch has on record, but for those that the run's jobs have written."""
    with_code = launch.with_code()
    outputs = Outputs(launch.run)
    project = real(next(iter(with_code.copies())) if with_code else launch.program().cwd)
    paths = {name: project / name for name in _provenance(launch).files}
    return {name: path for name, path in paths.items() if path.suffix == ".py" or str(path) not in outputs}


def _holds_program_files(job_dir: Path) -> bool:
    with contextlib.suppress(OSError):
        return any(name not in OF_THE_RUN and not name.endswith(".log") for name in files.listing(job_dir))
    return False


@dataclass
class _Logged:
    """What one attempt has logged."""

    steps: dict[str, list[float]] = field(default_factory=dict)  # The two lowest steps of each metric.
    counts: dict[str, int] = field(default_factory=dict)  # How many values each metric has.
    has_loaded_checkpoint: bool = False

    def add(self, row: Row) -> None:
        self.has_loaded_checkpoint |= RESUMED in row
        for name in row["metrics"]:
            self.counts[name] = self.counts.get(name, 0) + 1
            if isinstance(row["step"], int | float):
                self.steps[name] = sorted({*self.steps.get(name, ()), row["step"]})[:2]


def cut(reruns: Sequence[Rerun], rows: Iterable[Row]) -> Cut:
    """Work out what counts from the rows of all the job's ranks. This function is pure."""
    logged: dict[int, _Logged] = defaultdict(_Logged)
    for row in rows:
        logged[attempt_of(row)].add(row)
    found = Cut()
    ends = [*(rerun.attempt for rerun in reruns[1:]), math.inf]
    for rerun, end in zip(reruns, ends, strict=True):
        old = [logged[number] for number in sorted(logged) if found.first_attempt <= number < rerun.attempt]
        new = [logged[number] for number in sorted(logged) if rerun.attempt <= number < end]
        has_resumed = _has_resumed(rerun, old, new)
        if has_resumed is None:
            # A program that finds its work done logs nothing. One that was cut short would use the files that it has.
            has_resumed = rerun.had_files and not (new and rerun.follows_completion)
            found.may_mix_code |= has_resumed and rerun.has_new_code and bool(old)
        if rerun.has_new_code and not has_resumed:
            found = Cut(first_attempt=rerun.attempt)
            continue
        for name in {name for attempt in new for name in attempt.counts}:
            is_series = sum(attempt.counts.get(name, 0) for attempt in old) > 1
            if not (has_resumed and is_series):
                found.first_without_step[name] = rerun.attempt
    return found


def _has_resumed(rerun: Rerun, old: list[_Logged], new: list[_Logged]) -> bool | None:
    """Return whether the rerun has taken up the earlier work, or None if what it has logged does not show that."""
    silent = list(itertools.takewhile(lambda attempt: not attempt.counts, new))
    up_to_first_metric = new[: len(silent) + 1]
    if any(attempt.has_loaded_checkpoint for attempt in up_to_first_metric):
        return True
    if not new or not up_to_first_metric[-1].steps:
        return None
    for name, steps in up_to_first_metric[-1].steps.items():
        old_first = min((attempt.steps[name][0] for attempt in old if name in attempt.steps), default=math.inf)
        if len(steps) > 1:
            has_skipped_steps = steps[0] > steps[1] - steps[0]  # A new start logs its first value within one interval.
        else:
            has_skipped_steps = not rerun.follows_completion
        if steps[0] > old_first and has_skipped_steps:
            return True
    return False
