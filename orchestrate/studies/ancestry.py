"""What new jobs owe to earlier ones: a parent, the values that it had, and a copy of its files."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from omegaconf import DictConfig

from orchestrate.backends import control
from orchestrate.launch import experiment, explain
from orchestrate.launch.compose import Inheritance, Planned, Point, Source, Study
from orchestrate.launch.request import LaunchRequest
from orchestrate.launch.snapshot import Wanted, todays_checksums
from orchestrate.runs import find, identity, provenance
from orchestrate.runs.folder import JOB_ID, MARKER, RunFolder, real
from orchestrate.runs.records import Identity, Job, Program
from orchestrate.studies import continuing, each_parent, lineage, parents
from orchestrate.studies.earlier_values import EarlierValues
from orchestrate.studies.parents import Parent
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused

_MOST_FILES_NAMED = 5
_IN_OPTIMIZERS_STATE = re.compile(r"(^|[._])(lr|learning_rate|optim\w*|sched\w*|weight_decay|momentum)($|[._])")


class _FromEarlierJob(Inheritance):
    def __init__(self, program: Program, parent: Parent | None, earlier_values: EarlierValues | None = None) -> None:
        self.variables: dict[str, str | None] = {}  # Those that `resume` has changed for the earlier job.
        self.parent = parent
        self._program = program
        self._earlier_values = earlier_values
        if parent:
            self.parent_dir = parent.dir
            self.parent_version = parent.version
            self.continues = parent.continues

    def apply(self, config: DictConfig) -> list[str]:
        notes = []
        if self._earlier_values and (kept := self._earlier_values.apply(config)):
            notes.append(f"the config files have changed since; these keep their earlier values: {', '.join(kept)}")
        if self.parent and not (self.parent.bind(config, self._program) or self._earlier_values):
            notes.append("warning: nothing refers to ${parent_dir} or ${parent:KEY}, so all parents get the same jobs")
        return notes

    def mark(self, job: Job, identity: Identity) -> Job:
        job = job.with_variables(self.variables)
        if self.parent is None:
            return job
        return replace(
            job,
            parent=self.parent.dir,
            continues=self.parent.continues,
            parent_overrides=self.parent.labels,
            parent_version=self.parent.version,
            reads_parent=self.parent.is_read_by(identity),
        )


class Ancestry(Study):
    def __init__(self, request: LaunchRequest, source: Source) -> None:
        self.notes: list[str] = []
        self._request = request
        self._source = source
        self._inheritances = [_FromEarlierJob(source.program, None)]  # The sweep is made once from each.
        self._models = list(map(find.job_in, request.branch.jobs))
        if request.stage.each:
            chosen, self.notes = each_parent.chosen(request)
            self._inheritances = [_FromEarlierJob(source.program, parent) for parent in chosen]
        elif request.branch.jobs:
            self._inheritances = [
                self._after(run, job, self._parent(run, job, request.branch.continues)) for run, job in self._models
            ]
        elif request.repeats:
            self._models = lineage.repeated(request)
            self._inheritances = [self._after(run, job, self._same_parent(job)) for run, job in self._models]
        elif request.search and request.into and RunFolder(request.into).search():
            run, job = lineage.model_of(request)  # A search's later trials have the parent of its first ones.
            self._inheritances = [self._after(run, job, self._same_parent(job))]
        self._parents = [each.parent for each in self._inheritances if each.parent]
        self.sweeps = len(self._inheritances)

    def points(self, sweep: Sequence[Sequence[str]]) -> list[Point]:
        """Return the sweep once for each parent. Its points have the overrides of the first job of `--from`."""
        spread = []
        for index, source in enumerate(self._inheritances):
            choices = (
                source.parent.choices(self._request.overrides) if source.parent and self._request.stage.each else {}
            )
            for point in sweep:
                if index and self._models:
                    spread.append(Point(self._on_top_of(self._models[index][1], point), source))
                else:
                    spread.append(Point([choices.get(key_of(override), override) for override in point], source))
        return spread

    def check_folder(self, path: Path) -> None:
        """Refuse a folder for a new run that would change a parent's files."""
        for parent in self._parents:
            if Path(parent.dir).is_relative_to(real(path)) and (path / MARKER).exists():
                raise Refused("hydra.sweep.dir is the parent's own run. To add to that, use --into.")
            if parent.continues:
                continuing.require_outside(Path(parent.dir), path)

    def check(self, planned: list[Planned]) -> None:
        jobs = [each.job for each in planned]
        if any(job.continues and JOB_ID in job.dir for job in jobs):
            raise Refused("--continue needs the job's folder at once. Give a hydra.sweep.subdir without hydra.job.id.")
        if (
            self._request.stage.after
            and not self._parents
            and any(parents.is_needed(each.identity) for each in planned)
        ):
            raise Refused("--after gives no parent, so ${parent_dir} and ${parent:KEY} have no value. Use --each.")
        parent_in: dict[str, str | None] = {}
        for job in jobs:
            if JOB_ID not in job.dir and parent_in.setdefault(job.dir, job.parent) != job.parent:
                raise Refused(
                    f"the jobs of two parents would share the folder {job.dir}. "
                    "Add 'hydra.sweep.subdir=${hydra.job.num}'."
                )

    def changes_of_code(self, wanted: Wanted) -> list[str]:
        """Return a warning for each earlier job whose code is not today's."""
        if self._request.target.snapshot and self._source.is_built_in:
            return self._changes_of_built_in_task(wanted)
        if self._request.target.snapshot or not (self._request.into or self._models):
            return []
        models = self._models or [lineage.model_of(self._request)]
        if self._request.repeats:
            models = list({job.launch: (run, job) for run, job in reversed(models)}.values())
        notes = []
        today = todays_checksums(self._source.program, models[0][1].settings.snapshot_max_mb, wanted)
        for run, job in models:
            if names := provenance.changed(provenance.recorded(run.launch(job.launch)).files, today):
                more = f" and {len(names) - _MOST_FILES_NAMED} more" if len(names) > _MOST_FILES_NAMED else ""
                notes.append(
                    f"warning: the code has changed since job {job.number} ({', '.join(names[:_MOST_FILES_NAMED])}"
                    f"{more}). What starts now has today's, unless you add --same-code"
                )
        return notes

    def _changes_of_built_in_task(self, wanted: Wanted) -> list[str]:
        """Our own package is always today's, so `--same-code` cannot bring back an edit of the built-in task."""
        run, job = lineage.model_of(self._request)
        today = todays_checksums(self._source.program, job.settings.snapshot_max_mb, wanted)
        names = provenance.changed(provenance.recorded(run.launch(job.launch)).files, today)
        if job.task.startswith("orchestrate.") and any("orchestrate/reference/" in name for name in names):
            return [f"warning: the built-in task has changed since job {job.number}, and only today's can run"]
        return []

    @contextlib.contextmanager
    def copies(self, run: RunFolder, jobs: list[Job]) -> Iterator[list[str]]:
        """Give the new ones of these jobs their parents' files, as `continuing.copies` does."""
        recorded = len(run.job_numbers())
        warnings = []
        with contextlib.ExitStack() as until_recorded:
            for parent in self._parents:
                if new := [
                    job for job in jobs if job.continues and job.parent == parent.dir and job.number >= recorded
                ]:
                    parent_run, parent_job = find.job_in(parent.dir)
                    attempts = filter(None, (folder.read() for folder in parent_run.attempts_of(parent_job)))
                    began = min((each.started for each in attempts), default=0)
                    warnings += until_recorded.enter_context(continuing.copies(Path(parent.dir), began, run, new))
            yield warnings

    def _parent(self, run: RunFolder, job: Job, continues: bool) -> Parent:
        parent = replace(each_parent.of(run, job), labels=job.parent_overrides, continues=continues)
        if continues and not self._request.stage.awaited:  # A stage is checked again when it starts.
            self._check_continuation(run, job, Path(parent.dir))
        return parent

    def _same_parent(self, job: Job) -> Parent | None:
        """Return the job's parent, for another job beside it. The values that it gave are in the job's config."""
        if job.parent is None:
            return None
        if job.continues:
            return self._parent(*find.job_in(job.parent), continues=True)
        return Parent(job.parent, {}, "", job.parent_overrides, version=job.parent_version)

    def _after(self, run: RunFolder, job: Job, parent: Parent | None) -> _FromEarlierJob:
        """Return what the jobs inherit that take after this one."""
        source = self._source
        try:
            today = source.loader.load_sweep_config(source.master, job.overrides)
        except explain.CONFIG_ERRORS as error:
            raise Refused(f"the overrides of job {job.number} of {run} no longer fit the config: {error}") from None
        typed = list(map(key_of, self._request.overrides))
        earlier = EarlierValues(identity.recorded(run, job), today, source.program, typed)
        self.notes += earlier.notes
        inheritance = _FromEarlierJob(source.program, parent, earlier)
        inheritance.variables = {
            name: value for name, value in job.env_changes.items() if f"hydra.job.env_set.{name}" not in typed
        }
        return inheritance

    def _on_top_of(self, model: Job, point: Sequence[str]) -> list[str]:
        typed = set(map(key_of, self._request.overrides))
        own = [each for each in point if key_of(each) in typed or each not in self._models[0][1].overrides]
        return experiment.merge([experiment.Line(override, "") for override in model.overrides], own)[0]

    def _check_continuation(self, run: RunFolder, job: Job, folder: Path) -> None:
        if control.survey(run, [job.number])[0].verdict is None:
            raise Refused(f"job {job.number} of {run} is live, so its files may change. `wait` for it, or `cancel` it.")
        if not folder.is_dir():
            raise Refused(f"job {job.number} of {run} has no files to continue from. Leave out --continue.")
        keys = [key for key in map(key_of, self._request.overrides) if _IN_OPTIMIZERS_STATE.search(key)]
        if keys and not self._source.is_built_in:
            self.notes.append(
                f"warning: a program that loads its optimizer's state gets the old {', '.join(keys)} back"
            )
