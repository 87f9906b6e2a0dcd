"""The Python API: `launch`, `Run` and `Job`. It never imports torch, and leaves the caller's process as it was."""

import functools
import html
import inspect
import io
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrate import backends, optional
from orchestrate.backends import control, stage_status
from orchestrate.console import frames, groups, job_config, paper, report, tables, transcript, waiting
from orchestrate.console.screen import Screen
from orchestrate.console.views import View
from orchestrate.launch import override_dicts
from orchestrate.launch.override_dicts import sweep
from orchestrate.launch.request import (
    APP,
    BUILT_IN,
    MODULE,
    SCRIPT,
    BranchRequest,
    LaunchRequest,
    ResumeRequest,
    SearchRequest,
    StageRequest,
    Target,
    hold_request,
)
from orchestrate.runs import cleaning, find
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import State
from orchestrate.util import stacks
from orchestrate.util.errors import Refused
from orchestrate.util.words import plain

PathLike = str | os.PathLike[str]
Overrides = Sequence[str] | Mapping[str, Any]


def launch(
    overrides: Overrides = (),
    backend: str = "local",
    *,
    app: PathLike | None = None,
    script: PathLike | None = None,
    module: str | None = None,
    args: Sequence[object] = (),
    name: str | None = None,
    experiment: PathLike | None = None,
    config_dir: PathLike | None = None,
    into: "Run | PathLike | None" = None,
    repeat: Overrides = (),
    from_job: "Job | PathLike | Sequence[Job | PathLike] | None" = None,
    continue_: bool = False,
    same_code: bool = False,
    after: "Run | PathLike | None" = None,
    each: "Run | PathLike | None" = None,
    top: int | None = None,
    by: str | None = None,
    search: int | None = None,
    maximize: str | None = None,
    minimize: str | None = None,
    pruner: str | None = None,
    search_seed: int | None = None,
    on: str | None = None,
    inside: "Run | str | int | None" = None,
) -> "Run":
    """Submit a run as the command's `--detach` does, and return it. The run outlives this process.

    `overrides` is a list of strings as on the command line, or a dict. In a dict each value keeps its type: a list or a
    tuple is one value, and `sweep([...])` or a `range` makes a job for each. A nested dict stands for dotted names, and
    a setting that the config lacks needs a `+` before its name. `backend` is "local" or "slurm".

    The other arguments are the command's options of the same names. `app`, `script` and `module` name a file or a
    module, never a function. `args` are the arguments after `--`, `experiment` is `-c`, `config_dir` is `-cd`,
    `from_job` is `--from`, and `inside` is `--in`. Where an option names a run or a job, a `Run` or a `Job` will do.
    `repeat` goes with `into`, as in `{"seed": [3, 4]}`.

    With `on`, the run's `dir` is a copy on this machine, which each reading call brings up to date. A connection that
    is lost during the launch raises `ConnectionError`.
    """
    if sum(map(bool, (app, script, module))) > 1:
        raise Refused("give only one of app=, script= and module=.")
    kind = BUILT_IN
    program = ""
    for each_kind, given in ((APP, app), (SCRIPT, script), (MODULE, module)):
        if given:
            kind = each_kind
            program = _program(kind, given)
    if search is None and (maximize or minimize or pruner or search_seed):
        raise Refused("maximize=, minimize=, pruner= and search_seed= go with search=.")
    if args and not (program or into or from_job):
        raise Refused("args= is for script=, module= or app=. The built-in task takes overrides.")
    hydra_flags: dict[str, str | bool] = {"config-dir": os.fspath(config_dir)} if config_dir else {}
    request = LaunchRequest(
        _known(backend) if inside is None else "slurm",
        [*_overrides(overrides), *_repeats(repeat)],
        Target(kind, program, _words(args, "args"), hydra_flags, same_code),
        experiment=os.fspath(experiment) if experiment else None,
        name=name,
        detach=True,
        inside=_allocation(inside),
        into=_path_of(into),
        repeats=bool(repeat),
        branch=BranchRequest(_paths_of(from_job), continue_),
        stage=StageRequest(_path_of(after), _path_of(each), top, by),
        search=None if search is None else SearchRequest(search, maximize, minimize, pruner, search_seed),
    )
    if on is None and isinstance(inside, Run):
        on = optional.remote.host_of(inside._folder)
    return _submit(replace(request, command=_as_command(request)), on)


def hold(
    overrides: Overrides = (), *, name: str | None = None, config_dir: PathLike | None = None, on: str | None = None
) -> "Run":
    """Get a Slurm allocation as the command's `hold` does, and return its run once it is granted.

    `overrides` give its size, as in `{"nodes": 2, "tasks_per_node": 4}`. To run jobs in it, pass the run to `launch` as
    `inside`. To release the allocation, call the run's `cancel`.
    """
    words = _overrides(overrides)
    return _submit(hold_request(name, words, os.fspath(config_dir) if config_dir else None, ["hold", *words]), on)


def _allocation(given: "Run | str | int | None") -> str | None:
    if isinstance(given, Run):
        return given._folder.read().name if given._folder.is_copy() else str(given.dir)
    return None if given is None else str(given)


def _submit(request: LaunchRequest, on: str | None) -> "Run":
    if copy := optional.remote.launch_for_api(request, on):
        return Run(copy.path)
    return Run(_serve(request))


def _program(kind: str, given: object) -> str:
    """A rank starts the program anew from its file, so an object of this process cannot stand for it."""
    if isinstance(given, str | os.PathLike):
        return str(os.fspath(given))
    wanted = "a module's name" if kind == MODULE else "a file's path"
    what = "a function" if inspect.isroutine(given) else f"a {type(given).__name__}"
    module = given if inspect.ismodule(given) else inspect.getmodule(given)
    file = getattr(module, "__file__", None)
    fix = "Save the program in a file, such as train.py, and give that"
    if file and stacks.is_users(file):
        fix = f"Write {kind}={getattr(module, '__name__', '') if kind == MODULE else shown(Path(file))!r}"
    if kind == APP:
        fix += ". The file must call its @hydra.main function under `if __name__ == '__main__':`"
    raise Refused(f"{kind}= takes {wanted}, not {what}: each rank runs the program from its file. {fix}.")


def _overrides(given: Overrides) -> list[str]:
    return override_dicts.as_words(given) if isinstance(given, Mapping) else _words(given, "overrides")


def _repeats(given: Overrides) -> list[str]:
    """The values to repeat with are a sweep, so here a list is one too."""
    if isinstance(given, Mapping):
        lists = {key: sweep(value) for key, value in given.items() if isinstance(value, list | tuple)}
        return _overrides({**given, **lists})
    return [given] if isinstance(given, str) else _words(given, "repeat")


def _as_command(request: LaunchRequest) -> list[str]:
    """Return the gist of the call in the command's words, for `list` to show."""
    target = request.target
    stage = request.stage
    flags = {f"--{target.kind}": target.name, "--in": request.inside, "-c": request.experiment}
    flags |= {"--after": stage.after, "--each": stage.each}
    words = [word for flag, value in flags.items() if value for word in (flag, value)]
    words += request.overrides
    return [*words, "--", *target.arguments] if target.arguments else words


def _serve(request: LaunchRequest | ResumeRequest) -> str:
    from orchestrate.launch import entry  # A laptop that only works on other hosts does not load what starts jobs.

    return entry.serve_in_child(request)


def _path_of(given: "Run | Job | PathLike | None") -> str | None:
    return None if given is None else os.fspath(given.dir if isinstance(given, Run | Job) else given)


def _numbers(jobs: Iterable[int] | None) -> list[int] | None:
    if isinstance(jobs, str):  # "12" would be jobs 1 and 2.
        raise Refused(f"jobs must be a list of numbers, not {jobs!r}.")
    return None if jobs is None else sorted(set(map(int, jobs)))


def _paths_of(given: "Job | PathLike | Sequence[Job | PathLike] | None") -> list[str]:
    several = [given] if isinstance(given, Job | str | os.PathLike) else given or []
    return [str(_path_of(each)) for each in several]


def _known(backend: str) -> str:
    if backend not in backends.KINDS:
        raise Refused(f"there is no backend {backend!r}. Choose from: {', '.join(backends.KINDS)}.")
    return backend


def _words(values: Sequence[object], name: str) -> list[str]:
    if isinstance(values, str | dict):
        raise Refused(f"{name} must be a list of strings, as on the command line, not {values!r}.")
    return list(map(str, values))


class _AttributeDict(dict[str, Any]):
    """A dict whose keys can also be read as attributes, as those of a Hydra config can."""

    def __init__(self, values: dict[str, Any]) -> None:
        super().__init__(
            {key: _AttributeDict(value) if isinstance(value, dict) else value for key, value in values.items()}
        )

    def __getattr__(self, name: str) -> Any:
        if name not in self:
            raise AttributeError(name)
        return self[name]


@dataclass(frozen=True)
class Job:
    """A job as it was when it was read. Its fields mean what they do in `status --json`."""

    number: int
    state: str
    overrides: list[str]
    result: Any
    metrics: dict[str, Any]
    failure: Any  # None, or a dict with `rank`, `kind`, `message` and `host`.
    warnings: list[str]
    findings: list[Any]  # Each is a dict with `check`, `step`, `ranks` and `message`.
    progress: Any  # None, or a dict with `step`, `total`, `steps_per_s` and `seconds_left`.
    stall: Any  # None, or a dict with `seconds`, `ranks` and `message`.
    hosts: list[str]
    services: list[Any]
    note: str | None
    detail: str | None
    dir: Path
    parent: Path | None
    _folder: RunFolder = field(repr=False, compare=False)

    @functools.cached_property
    def config(self) -> Any:
        """The job's config, as a dict whose keys are attributes too. Its paths are those that the job used.

        Interpolations of other settings, of Hydra's own values and of the variables in `env_set` are resolved. Those
        that only the running job could resolve stay as text, such as `${oc.env:HOME}`.
        """
        return _AttributeDict(job_config.of(self._folder, self.number))

    def logs(self, rank: int | None = None, service: str | None = None, tail: int | None = None) -> str:
        """Return the job's output so far, as `logs` shows it. That of one rank or service comes without labels."""
        if tail is not None and tail < 0:
            raise Refused(f"tail is {tail}. Give a number of lines from 0.")
        folder = optional.remote.refresh(self._folder) if self._folder.is_copy() else self._folder
        return transcript.of(folder, self.number, rank, service, tail)

    def diff(self, other: "Job") -> dict[str, Any]:
        """Return how two jobs differ: a pair of values for each entry in `config` and `packages`, a patch for each file
        in `code`, and a list of what is `unknown`.
        """
        from orchestrate.console import comparing

        return comparing.differences(self.dir, other.dir)


class Run:
    """A run, given by its folder or its name. A name means the latest run with that name, and no argument the latest
    run of all. Each call reads the run's current state.

    Jupyter shows it as a table.
    """

    def __init__(self, run: PathLike | None = None) -> None:
        self._folder = find.find(None if run is None else os.fspath(run))

    @property
    def dir(self) -> Path:
        """The run's folder. For a run on another host, that is the copy on this machine."""
        return self._folder.path

    @property
    def jobs(self) -> list[Job]:
        """The run's jobs in their current state, in the order of their numbers."""
        return [self._job(row) for row in report.rows(self._refreshed())]

    def wait(self, timeout: float | None = None, until: Sequence[str] = ()) -> "Run":
        """Return once every job has ended, successfully or not. Raise TimeoutError after `timeout` seconds.

        `until` may name "failed" and "stalled". Then the wait also ends as soon as one job is in such a state.
        """
        events = waiting.events(until.split(",") if isinstance(until, str) else until)
        if self._folder.is_copy():
            optional.remote.wait(self._folder, timeout, events)
        elif waiting.wait(self._folder, timeout, events, say=lambda _: None) is waiting.Event.TIMEOUT:
            raise TimeoutError(f"{self._folder} is still live after {timeout:g} s")
        if found := stage_status.of(self._folder):  # A stage that never started has no job that could say so.
            Screen().say(f"warning: {self._folder} {found.state.value}: {found.note}")
        return self

    def cancel(self, jobs: Iterable[int] | None = None) -> "Run":
        """Cancel those jobs, or all. Programs get time to save a checkpoint, so call `wait` to see them end."""
        jobs = _numbers(jobs)
        if self._folder.is_copy():
            optional.remote.call_on_host(self._folder, "cancel", jobs=jobs)
        else:
            control.cancel_jobs(self._folder, jobs)
        return self

    def resume(
        self,
        overrides: Overrides = (),
        backend: str | None = None,
        *,
        jobs: Iterable[int] | None = None,
        inside: "Run | str | int | None" = None,
    ) -> "Run":
        """Submit the jobs that did not complete again. `overrides` may change launcher settings and environment
        variables.
        """
        numbers = _numbers(jobs)
        changes = _overrides(overrides)
        allocation = _allocation(inside)
        if self._folder.is_copy():
            optional.remote.call_on_host(
                self._folder, "resume", overrides=changes, backend=backend, jobs=numbers, inside=allocation
            )
            return self
        known = backend and _known(backend)
        _serve(ResumeRequest(str(self.dir), known, changes, numbers, detach=True, inside=allocation))
        return self

    def fetch(self, all: bool = False) -> "Run":
        """Copy the records, logs and metrics of a run on another host into `dir`. With `all`, copy every file."""
        optional.remote.fetch(self._folder, everything=all)
        return self

    def table(self, at: str | None = None, group: str | None = None) -> list[dict[str, Any]]:
        """Return a flat dict for each job: `job`, `state`, each override, the latest metrics, `result`, `failure`,
        `seconds` and `dir`. `pandas.DataFrame` takes the list.

        `at` is as in `status --at`, and adds each metric's step as `NAME.step`. With `group`, as in "seed" or
        "seed,fold", there is a dict for each group, with the means and `NAME.deviation`.

        An override keeps its type, and a list is JSON text. A dict that a job returns becomes `result.KEY`. If a name
        clashes with another column, a metric becomes `metric.NAME` and an override `config.NAME`.
        """
        rows = report.rows(self._refreshed(), at)
        return frames.groups(groups.means(rows, group)) if group else frames.table(rows)

    def markdown(self, at: str | None = None, group: str | None = None, metrics: Sequence[str] = ()) -> str:
        """Return the table of `status --markdown`."""
        return View(at, group, _words(metrics, "metrics")).for_paper([self._refreshed()], paper.MARKDOWN)

    def latex(self, at: str | None = None, group: str | None = None, metrics: Sequence[str] = ()) -> str:
        """Return the table of `status --latex`."""
        return View(at, group, _words(metrics, "metrics")).for_paper([self._refreshed()], paper.LATEX)

    def metrics(self) -> list[dict[str, Any]]:
        """Return a flat dict for each job and step: `job`, each override, `step`, `time`, `attempt` and the metrics."""
        return frames.history(report.rows(self._refreshed()))

    def plot(
        self,
        metric: str | Sequence[str] | None = None,
        output: PathLike | None = None,
        group: str | None = None,
        smooth: float = 0,
        *,
        x: str = "step",
        at: str | None = None,
        log_x: bool = False,
        log_y: bool = False,
        jobs: Iterable[int] | None = None,
    ) -> Path:
        """Draw one metric or several, as the subcommand `plot` does. Return the picture's path."""
        from orchestrate.console.plots import figure  # Late, as it imports numpy.

        metrics = [metric] if isinstance(metric, str) else list(metric or ())
        request = figure.Request(metrics, x, group, smooth, at, log_x, log_y, _numbers(jobs) or ())
        rows = report.rows(self._refreshed(), at)
        return figure.draw([self._folder], rows, request, Path(output) if output else None)

    def clean(self) -> list[Path]:
        """Remove the completed jobs' checkpoints other than the last and the best, and return their paths."""
        if self._folder.is_copy():
            return list(map(Path, optional.remote.call_on_host(self._folder, "clean")))
        paths = cleaning.removable(self._folder, control.survey(self._folder))
        cleaning.remove(paths)
        return paths

    def best(self, metric: str, mode: str | None = None, at: str | None = None) -> Job:
        """Return the job with the best value of a metric, or of `result`.

        `mode` is "min" or "max". By default it is "min" for a known name such as `val_loss`, and else "max". Only
        completed jobs are compared, unless there are none.
        """
        if mode is None:
            mode = paper.aim_by_name(metric) or "max"
        if mode not in ("max", "min"):
            raise Refused(f"mode is {mode!r}. Set it to max or min.")
        ranked = report.sort(report.rows(self._refreshed(), at), metric, descending=mode == "max")
        rivals = [row for row in ranked if isinstance(report.value_of(row, metric), int | float)]
        return self._job(next((row for row in rivals if row["state"] == State.COMPLETED), rivals[0]))

    def __repr__(self) -> str:
        rows = report.rows(self._refreshed())
        return f"{report.headline(self._folder, rows)}\n{tables.results(rows, io.StringIO())}"

    def _repr_html_(self) -> str:
        """Return the table that Jupyter shows."""
        rows = report.rows(self._refreshed())
        header, *body = tables.without_empty_columns(tables.job_table(rows, report.metric_names(rows)))
        lines = [_html_row("th", header), *(_html_row("td", cells) for cells in body)]
        caption = html.escape(report.headline(self._folder, rows))
        return f"<table><caption>{caption}</caption>{''.join(lines)}</table>"

    def _refreshed(self) -> RunFolder:
        """Return the folder, brought up to date if the run is on another host."""
        return optional.remote.refresh(self._folder) if self._folder.is_copy() else self._folder

    def _job(self, row: report.Row) -> Job:
        as_they_are = ("number", "state", "overrides", "result", "metrics", "warnings", "hosts", "note", "detail")
        values = {name: row[name] for name in as_they_are}
        values |= {name: row[name] and _AttributeDict(row[name]) for name in ("failure", "progress", "stall")}
        values |= {name: list(map(_AttributeDict, row[name])) for name in ("findings", "services")}
        return Job(**values, dir=Path(row["dir"]), parent=row["parent"] and Path(row["parent"]), _folder=self._folder)


def _html_row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(plain(cell))}</{tag}>" for cell in cells) + "</tr>"
