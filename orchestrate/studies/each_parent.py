"""`--each`, `--top` and `--by`: which jobs of an earlier run become parents."""

from dataclasses import replace

from orchestrate.console import distinctions, paper, report
from orchestrate.console.report import Row
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs import files, find, identity, parentage
from orchestrate.runs.folder import JOB_ID, RunFolder
from orchestrate.runs.records import Identity, Job, State
from orchestrate.studies.parents import Parent
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered


def of(run: RunFolder, job: Job) -> Parent:
    folder = find.dir_of(run, job, run.attempts_of(job) if JOB_ID in job.dir else [])
    config = identity.recorded(run, job).config
    cwd = run.launch(job.launch).program().cwd
    return Parent(str(folder), config, cwd, overrides=job.overrides, version=parentage.version_of(run, job))


def chosen(request: LaunchRequest) -> tuple[list[Parent], list[str]]:
    """Return the parents in the order of their numbers, and notes on the choice."""
    run = RunFolder(str(request.stage.each))
    notes = []
    name, aim = report.name_and_aim(request.stage.by or "")
    if aim is None and paper.aim_by_name(name) == "min":
        aim = "min"
        notes.append(f"--by {name} keeps the lowest values. For the highest, write --by {name}:max")
    if request.stage.awaited:
        return [stand_in(run)], notes
    every = report.rows(run)
    rows = [row for row in every if row["state"] == State.COMPLETED]
    if not rows:
        raise Refused(f"no job of {run} has completed. `resume` it.")
    if others := [row["number"] for row in every if not State(row["state"]).is_done]:
        notes.append(f"warning: {numbered('job', others)} of {run} did not complete, and so will have no children")
    if request.stage.top:
        rows = _best(rows, request.stage.top, name, aim != "min", notes)
    labels = _labels(every)
    submissions = run.submissions()
    parents = [replace(of(run, run.job(row["number"], submissions)), labels=labels[row["number"]]) for row in rows]
    groups = stand_in(run).choices(request.overrides).keys()
    for parent in parents:
        for key in groups - parent.choices(request.overrides).keys():
            raise Refused(f"{parent.dir} has no override of {key} to pass on, unlike job 0. Give {key} by itself.")
    return parents, notes


def stand_in(run: RunFolder) -> Parent:
    """Return the first job that the run has or will have, to stand in while the parents are not known."""
    if (stage := run.waiting_stage()) is None:
        return of(run, run.job(0))
    planned = files.read(Identity, run.job_identity(0))
    return Parent(str(run.path / "0"), planned.config if planned else {}, ".", overrides=stage.example)


def _best(rows: list[Row], count: int, name: str, maximizes: bool, notes: list[str]) -> list[Row]:
    ranked = [row for row in report.sort(rows, name, maximizes) if report.is_finite(report.value_of(row, name))]
    if lacking := {row["number"] for row in rows} - {row["number"] for row in ranked}:
        notes.append(f"warning: --top skips {numbered('job', lacking)}, where {name} is missing or not finite")
    if len(ranked) < count:
        notes.append(f"warning: --top is {count}, but there are only {len(ranked)} to choose from")
    best = sorted(ranked[:count], key=lambda row: row["number"])
    notes.append(f"the best by {name}: {numbered('job', (row['number'] for row in best))}")
    return best


def _labels(rows: list[Row]) -> dict[int, list[str]]:
    """Return each job's swept keys, as its children's tables show them. No two parents may look the same there."""
    found = distinctions.of(rows)
    keys = dict.fromkeys(key for own in found for key in own)
    values = [{key: override.partition("=")[2] or "null" for key, override in own.items()} for own in found]
    swept = [key for key in keys if key.startswith("parent.") or len({own.get(key) for own in values}) > 1]
    labels = [[f"parent.{key}={own[key]}" for key in swept if key in own] for own in values]
    if len(set(map(tuple, labels))) < len(labels):
        labels = [[f"parent.job={row['number']}", *own] for row, own in zip(rows, labels, strict=True)]
    return {row["number"]: own for row, own in zip(rows, labels, strict=True)}


def with_stand_in_choices(run: RunFolder, typed: list[str], overrides: list[str]) -> list[str]:
    """The sweep's own config needs some choice for a group that the parents will choose."""
    choices = stand_in(run).choices(typed)
    return [choices.get(key_of(override), override) for override in overrides]
