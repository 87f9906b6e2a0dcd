"""`status` as data: a row for each job, sorted or grouped."""

import os
import re
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrate.backends import stage_status
from orchestrate.backends.control import survey
from orchestrate.console import activity, distinctions, holds, usage
from orchestrate.console.screen import without_colours
from orchestrate.runs import files, heartbeats, metrics, pauses, starts, upgrade
from orchestrate.runs.folder import AttemptFolder, RunFolder, shown
from orchestrate.runs.records import Finding, Job, Program, Size, State
from orchestrate.runs.settings import Settings
from orchestrate.runs.status import JobStatus, read_all
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean, numbered, plain, short

Row = dict[str, Any]
_LOG_LINES = 200
_DRIVERS_WARNINGS = ("warning: hydra.launcher.notify", "warning: Hydra's on_multirun_end")


def rows(run: RunFolder, at: str | None = None, known: list[JobStatus] | None = None) -> list[Row]:
    """Return the jobs of `status --json`. These names are public: add to them, but change none.

    With `at`, each metric has the value that `--at` chooses, and `steps` says where. `known` spares a survey.
    """
    choose = _chooser(at) if at else None
    jobs = [row_of(run, status) for status in (statuses(run) if known is None else known)]
    _warn_of_shared_folders(jobs)
    if at and choose:
        for row in jobs:
            points = choose(run.metrics(row["number"]))
            row["metrics"] = {name: _finite(value) for name, (_, value) in points.items()}
            row["steps"] = {name: _finite(step) for name, (step, _) in points.items()}
        name, aim = name_and_aim(at)
        if aim and metric_names(jobs):
            require_metric(jobs, name)
    return jobs


def about(run: RunFolder) -> Row:
    """Return the fields of `status --json` that are the run's own."""
    record = run.read()
    fields: Row = {"name": record.name, "dir": str(run.path), "format": record.format, "created": record.created}
    fields |= {"git_commit": record.git_commit, "git_dirty": record.git_dirty, "command": _command(run), "stage": None}
    fields["hold"] = holds.about(run)
    found = stage_status.of(run)
    if found:
        fields["stage"] = {"state": found.state.value, "note": found.note, "awaited": found.stage.awaited}
    return fields


def _command(run: RunFolder) -> list[str]:
    """Where it is not on record, as from the plugin, the program and its arguments must do."""
    command = run.read().command
    if command:
        return command
    program = files.read_if_whole(Program, run.launch(0).record) if run.launch_numbers() else None
    if program is None:
        return []
    words = [word for word in program.argv if word != "--multirun"]
    is_built_in = program.target == program.cwd
    if is_built_in:
        return words
    return [shown(Path(program.target)), *words]


def _warn_of_shared_folders(jobs: list[Row]) -> None:
    started = [row for row in jobs if row["attempts"]]
    sharers = Counter(row["dir"] for row in started)
    for row in started:
        if sharers[row["dir"]] > 1:
            row["warnings"].append("it shares its folder with another job, and may have taken that one's files")


def statuses(run: RunFolder) -> list[JobStatus]:
    """A stage that has not started shows the jobs that it will have, where those are known."""
    found = stage_status.of(run)
    return planned_statuses(found) if found else survey(run)


def planned_statuses(found: stage_status.StageStatus) -> list[JobStatus]:
    stage = found.stage
    size = Size(1, 1, 0)
    settings = Settings()
    points = enumerate(zip(stage.points, stage.dirs, strict=True))
    jobs = [Job(number, overrides, dir, "", size, settings, launch=stage.launch) for number, (overrides, dir) in points]
    return [JobStatus(job, found.state, [], reason=found.note) for job in jobs]


def _chooser(at: str) -> Callable[[Path], dict[str, tuple[Any, Any]]]:
    name, aim = name_and_aim(at)
    if at in ("last", "max", "min"):
        return lambda folder: metrics.at(folder, at)
    if aim:
        return lambda folder: metrics.at_best(folder, name, aim)
    mean = re.fullmatch(r"mean:([1-9][0-9]{0,8})", at)
    if mean:
        return lambda folder: metrics.mean_of_last(folder, int(mean[1]))
    raise Refused(f"at is {at!r}. Set it to last, max, min, METRIC:min, METRIC:max or mean:N, with N from 1.")


def name_and_aim(word: str) -> tuple[str, str | None]:
    """Split a word such as `val_loss:min`. A metric's own name may have colons too."""
    name, _, aim = word.rpartition(":")
    if name and aim in ("min", "max"):
        return name, aim
    return word, None


def only(jobs: list[Row], names: list[str]) -> list[Row]:
    """Return the rows with just those metrics, in that order."""
    return [row | {"metrics": {n: row["metrics"][n] for n in names if n in row["metrics"]}} for row in jobs]


def metric_names(jobs: Sequence[Row]) -> list[str]:
    return list(dict.fromkeys(name for row in jobs for name in row["metrics"]))


def value_names(jobs: Sequence[Row]) -> list[str]:
    """Return the names for which `value_of` finds something in some row."""
    results = [row["result"] for row in jobs if row.get("result") is not None]
    names = [name for result in results for name in (result if isinstance(result, dict) else ["result"])]
    return list(dict.fromkeys([*names, *metric_names(jobs)]))


def require_metric(jobs: Sequence[Row], name: str) -> None:
    if name not in metric_names(jobs):
        raise Refused(unknown_metric(jobs, name) + _unless_completed(jobs))


def unknown_metric(jobs: Sequence[Row], name: str) -> str:
    names = metric_names(jobs)
    choices = f" Choose from: {plain(', '.join(names))}." if names else ""
    return f"no job has logged '{name}'.{did_you_mean(name, names)}{choices}"


def _unless_completed(jobs: Sequence[Row]) -> str:
    """A metric is often missing because the jobs have not come so far."""
    if all(row.get("state", State.COMPLETED) == State.COMPLETED for row in jobs):
        return ""
    return f" The jobs: {tally(jobs)}. `status` without options says more."


def row_of(run: RunFolder, status: JobStatus) -> Row:
    job = status.job
    verdict = status.verdict
    listings = {folder: folder.names() for folder in status.attempts}
    ran = [folder for folder, names in listings.items() if folder.record.name in names]
    findings = _findings(run, listings)
    attempt = status.attempt or (ran[-1].read() if ran else None)
    latest = metrics.latest(run.metrics(job.number)) if status.attempts or verdict else {}
    is_suspect = any(isinstance(value, float) and not is_finite(value) for value in latest.values())
    diverged = metrics.diverged(run.metrics(job.number)) if is_suspect else []
    start = starts.of_attempt(ran[-1], listings[ran[-1]]) if ran else None
    paused = pauses.of_attempt(ran[-1], listings[ran[-1]]) if ran and status.state is State.RUNNING else []
    seconds = None
    note = status.reason
    if paused:
        note = f"{numbered('rank', [pause.rank for pause in paused])} paused for `attach`, at {paused[0].where}"
    if attempt and verdict and verdict.time:
        seconds = round(verdict.time - attempt.started, 1)
    elif status.attempt and not verdict:
        seconds = round(time.time() - status.attempt.started, 1)
    if verdict and not verdict.failure:
        note = note or verdict.note
    failure = None
    if verdict and verdict.failure:
        failure = asdict(verdict.failure) | {"message": without_colours(verdict.failure.message)}
    return {
        "number": job.number,
        "state": status.state.value,
        "overrides": job.overrides,
        "dir": os.path.normpath(run.path / (attempt or job).dir),
        "result": verdict and verdict.result,
        "metrics": {name: _finite(value) for name, value in latest.items()},
        "failure": failure,
        "detail": without_colours(verdict.detail) if verdict and verdict.detail else None,
        **activity.of(run, status, {folder: listings[folder] for folder in ran}),
        "attempts": len(ran),
        "seconds": seconds,
        "logs": str(ran[-1].path) if ran else None,
        "slurm_id": job.handle or job.allocation or (attempt.handle if attempt and job.pool else None),
        "note": without_colours(note) or None,
        "warnings": list(map(without_colours, [*_as_warnings(findings, status), *_warnings(run, status, diverged)])),
        "findings": list(map(asdict, findings)),
        "diverged": diverged,
        "paused": sorted(pause.rank for pause in paused),
        "start": {"warm": start.warm, "reason": start.reason} if start else None,
        "usage": usage.of(job, verdict),
        "run": str(run.path),
        "parent": job.parent,
        "parent_overrides": job.parent_overrides,
        "launch": None if _ran_later_code(run, job) else job.launch,
    }


def outline(run: RunFolder, job: Job) -> Row:
    """Return the fields of a row that tell a job from others, which take no reading."""
    fields = {"overrides": job.overrides, "parent": job.parent, "parent_overrides": job.parent_overrides}
    return {"number": job.number, "run": str(run.path), **fields}


def _findings(run: RunFolder, listings: dict[AttemptFolder, list[str]]) -> list[Finding]:
    """Return each check's first finding, in the attempts since the job last started anew."""
    found: dict[str, Finding] = {}
    for folder, names in listings.items():
        findings = folder.findings(names)
        if findings and folder.number >= metrics.cut_by_reruns(run.metrics(folder.job)).first_attempt:
            for finding in findings:
                found.setdefault(finding.check, finding)
    return list(found.values())


def _as_warnings(findings: list[Finding], status: JobStatus) -> list[str]:
    """A finding that has ended the job shows as its failure."""
    failure = status.verdict.failure if status.verdict else None
    return [str(finding) for finding in findings if not (failure and failure.message == str(finding))]


def _warnings(run: RunFolder, status: JobStatus, diverged: list[str]) -> list[str]:
    """A job's numbers may come from all its attempts since it last started anew, so their warnings all count."""
    found = list(status.verdict.warnings) if status.verdict else []
    if diverged:
        found.append(f"it diverged: {', '.join(diverged)} ended as NaN or infinite")
    if len(status.attempts) < 2:
        return found
    cut = metrics.cut_by_reruns(run.metrics(status.job.number))
    if cut.may_mix_code:
        found.append("its metrics include those of an earlier attempt, which ran other code")
    earlier: dict[str, int] = {}
    for folder in status.attempts:
        if folder.number < cut.first_attempt:
            continue
        verdict = folder.verdict()
        if verdict:
            earlier |= {text: folder.number for text in verdict.warnings if text not in found}
    return found + [f"in attempt {number}, {text}" for text, number in earlier.items()]


def _ran_later_code(run: RunFolder, job: Job) -> bool:
    """Return whether the job was resumed with the code of that day, which is not on record."""
    if not job.first_attempt:
        return False
    program = files.read_if_whole(Program, run.launch(job.launch).record)
    return not (job.use_snapshot and program and program.snapshot)


def _finite(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_finite, value))
    if isinstance(value, dict):
        return {key: _finite(inner) for key, inner in value.items()}
    if isinstance(value, int | float) and not is_finite(value):
        return None
    return value


def is_finite(value: Any) -> bool:
    """Return whether the value is a number that a float can hold. Python's integers have no limit."""
    return isinstance(value, int | float) and abs(value) <= sys.float_info.max


def value_of(row: Row, name: str) -> Any:
    """Return a metric, or else the result or its entry of that name."""
    result = row.get("result")
    if name in row["metrics"]:
        return row["metrics"][name]
    if isinstance(result, dict):
        return result.get(name)
    return result if name == "result" else None


def sort(jobs: list[Row], name: str, descending: bool) -> list[Row]:
    """Jobs without that metric come last."""
    have = [row for row in jobs if isinstance(value_of(row, name), int | float)]
    if not have:
        names = sorted({"result", *(metric for row in jobs for metric in row["metrics"])})
        choices = f"{did_you_mean(name, names)} Choose from: {plain(', '.join(names))}."
        raise Refused(f"no job has a number for '{name}'.{choices}{_unless_completed(jobs)}")
    rest = [row for row in jobs if not isinstance(value_of(row, name), int | float)]
    return sorted(have, key=lambda row: value_of(row, name), reverse=descending) + rest


def differing(jobs: Sequence[Row]) -> list[str]:
    """Return, for each job, those of its overrides that not all jobs share. A lone job has all of its own."""
    found = distinctions.of(jobs)
    shared = set.intersection(*({o.lstrip("+") for o in own.values()} for own in found)) if len(jobs) > 1 else set()
    return [" ".join(o for o in own.values() if o.lstrip("+") not in shared) for own in found]


def has_several_runs(jobs: Sequence[Row]) -> bool:
    return len({row["run"] for row in jobs}) > 1


def overridden_keys(jobs: Sequence[Row]) -> set[str]:
    return {key_of(override) for row in jobs for override in distinctions.overrides_of(row)}


def tally(jobs: Sequence[Row]) -> str:
    return ", ".join(f"{count} {state}" for state, count in Counter(map(activity.state, jobs)).items()) or "no jobs"


def headline(run: RunFolder, jobs: list[Row]) -> str:
    if not jobs:
        found = stage_status.of(run)
        if found:
            return plain(f"{run} {found.state.value}: {found.note}")
    return f"{plain(str(run))}: {tally(jobs)}"


def best_of_search(run: RunFolder, jobs: list[Row]) -> str | None:
    """Describe the best trial of the run's search, with overrides that a shell can take, if it has one."""
    search = run.search()
    if search is None:
        return None
    values = {row["number"]: value_of(row, search.metric) for row in jobs if row["state"] == State.COMPLETED}
    values = {number: value for number, value in values.items() if is_finite(value)}
    if not values:
        return None
    best = (max if search.maximizes else min)(values, key=values.__getitem__)
    row = next(row for row in jobs if row["number"] == best)
    headline = f"The best {search.metric} is {short(values[best], 20)}, of job {best}."
    again = f"To run just that config again: --from {shlex.quote(shown(Path(row['dir'])))}"
    return "\n".join(map(plain, [f"{headline} {again}", f"  {shlex.join(row['overrides'])}"]))


def driver_warnings(run: RunFolder) -> list[str]:
    """Return what has gone wrong with the run's notifications and with its `on_multirun_end`."""
    warnings = [line for line in driver_log(run, _LOG_LINES).splitlines() if line.startswith(_DRIVERS_WARNINGS)][-3:]
    if not run.is_copy() and heartbeats.dead_drivers(run):
        undone = []
        if any(each.job.settings.notify for each in read_all(run).values()):
            undone.append("hydra.launcher.notify is not run")
        if run.due_sweep_ends():
            undone.append("Hydra's on_multirun_end is not fired")
        if undone:
            warnings.append(
                f"warning: the process that watched {run} has died, so {' and '.join(undone)}. "
                "`resume` starts another, which catches up"
            )
    return warnings


def driver_log(run: RunFolder, lines: int) -> str:
    logs = upgrade.driver_logs(run)
    if files.is_listed(run.driver_log):
        logs.append(run.driver_log)
    return "\n".join(files.tail(log, lines) for log in logs).strip()
