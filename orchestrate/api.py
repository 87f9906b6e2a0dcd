"""The Python API: `launch`, `Run` and `Job`. It never imports torch, and leaves the caller's process as it was."""

import functools
import html
import io
import math
import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from orchestrate import backends, optional
from orchestrate.backends import control, stage_status
from orchestrate.console import frames, groups, paper, report, tables
from orchestrate.console.screen import Screen
from orchestrate.console.views import View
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
)
from orchestrate.runs import cleaning, find
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.words import plain

PathLike = str | os.PathLike[str]


def launch(
    overrides: Sequence[str] = (),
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
) -> "Run":
    """Submit a run as the command's `--detach` does, and return it. The run outlives this process."""
    if sum(map(bool, (app, script, module))) > 1:
        raise Refused("give only one of app=, script= and module=.")
    kind = BUILT_IN
    program = ""
    for each_kind, given in ((APP, app), (SCRIPT, script), (MODULE, module)):
        if given:
            kind = each_kind
            program = os.fspath(given)
    if search is None and (maximize or minimize or pruner or search_seed):
        raise Refused("maximize=, minimize=, pruner= and search_seed= go with search=.")
    if args and not (program or into or from_job):
        raise Refused("args= is for script=, module= or app=. The built-in task takes overrides.")
    hydra_flags: dict[str, str | bool] = {"config-dir": os.fspath(config_dir)} if config_dir else {}
    request = LaunchRequest(
        _known(backend),
        _words(overrides, "overrides"),
        Target(kind, program, _words(args, "args"), hydra_flags, same_code),
        experiment=os.fspath(experiment) if experiment else None,
        name=name,
        detach=True,
        into=_path_of(into),
        branch=BranchRequest(_paths_of(from_job), continue_),
        stage=StageRequest(_path_of(after), _path_of(each), top, by),
        search=None if search is None else SearchRequest(search, maximize, minimize, pruner, search_seed),
    )
    request = replace(request, command=_as_command(request))
    if copy := optional.remote.launch_for_api(request, on):
        return Run(copy.path)
    return Run(_serve(request))


def _as_command(request: LaunchRequest) -> list[str]:
    """Return the gist of the call in the command's words, for `list` to show."""
    target = request.target
    stage = request.stage
    flags = {f"--{target.kind}": target.name, "-c": request.experiment, "--after": stage.after, "--each": stage.each}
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
    dir: Path
    parent: Path | None
    _folder: RunFolder = field(repr=False, compare=False)

    @functools.cached_property
    def config(self) -> Any:
        return _AttributeDict(frames.config(self._folder, {"number": self.number, "dir": self.dir}))

    def diff(self, other: "Job") -> dict[str, Any]:
        """Return what differs in their `config`, `code` and `packages`, and what is `unknown`."""
        from orchestrate.console import comparing

        return comparing.differences(self.dir, other.dir)


class Run:
    """The run in that folder, or the latest of that name, or the latest of all. Each use reads it anew."""

    def __init__(self, run: PathLike | None = None) -> None:
        self._folder = find.find(None if run is None else os.fspath(run))

    @property
    def dir(self) -> Path:
        return self._folder.path

    @property
    def jobs(self) -> list[Job]:
        return [self._job(row) for row in report.rows(self._refreshed())]

    def wait(self, timeout: float | None = None) -> "Run":
        """Return once every job has ended, however it did. Raise TimeoutError after `timeout` seconds."""
        if self._folder.is_copy():
            optional.remote.wait(self._folder, timeout)
        else:
            self._wait_here(timeout)
        if found := stage_status.of(self._folder):  # A stage that never started has no job that could say so.
            Screen().say(f"warning: {self._folder} {found.state.value}: {found.note}")
        return self

    def _wait_here(self, timeout: float | None) -> None:
        backoff = Backoff(longest_s=0)
        numbers = None
        while True:
            may_grow = control.may_grow(self._folder)  # Asked first, or the last jobs could be added unseen.
            live = [each.job for each in control.survey(self._folder, numbers) if each.state.live]
            if not (live or may_grow or control.is_ending_a_sweep(self._folder)):
                return
            left_s = math.inf if timeout is None else timeout - backoff.waited_s()
            if left_s <= 0:
                raise TimeoutError(f"{self._folder} is still live after {timeout:g} s")
            backoff.longest_s = max(0.5, control.longest_pause_s(job.backend for job in live))
            backoff.sleep(at_most_s=left_s)
            numbers = None if may_grow else [job.number for job in live]

    def cancel(self, jobs: Iterable[int] | None = None) -> "Run":
        """Cancel those jobs, or all. A program that saves has its grace, so `wait` for the end."""
        jobs = _numbers(jobs)
        if self._folder.is_copy():
            optional.remote.call_on_host(self._folder, "cancel", jobs=jobs)
            return self
        if control.cancel_stage(self._folder, jobs):
            return self
        if jobs is None:
            control.cancel_search(self._folder)
        control.cancel(self._folder, control.survey(self._folder, jobs))
        return self

    def resume(
        self, overrides: Sequence[str] = (), backend: str | None = None, *, jobs: Iterable[int] | None = None
    ) -> "Run":
        """Submit the jobs that did not complete again. `overrides` may change the launcher's settings."""
        numbers = _numbers(jobs)
        changes = _words(overrides, "overrides")
        if self._folder.is_copy():
            optional.remote.call_on_host(self._folder, "resume", overrides=changes, backend=backend, jobs=numbers)
            return self
        _serve(ResumeRequest(str(self.dir), backend and _known(backend), changes, numbers, detach=True))
        return self

    def fetch(self, all: bool = False) -> "Run":
        """Bring the records, logs and metrics of a run on another host into `dir`, or with `all`, every file."""
        optional.remote.fetch(self._folder, everything=all)
        return self

    def table(self, at: str | None = None, group: str | None = None) -> list[dict[str, Any]]:
        """Return a flat row for each job, or for each `group` of them. Both arguments are as in `status`."""
        rows = report.rows(self._refreshed(), at)
        return frames.groups(groups.means(rows, group)) if group else frames.table(rows)

    def markdown(self, at: str | None = None, group: str | None = None, metrics: Sequence[str] = ()) -> str:
        """Return the table of `status --markdown`."""
        return View(at, group, _words(metrics, "metrics")).for_paper([self._refreshed()], paper.MARKDOWN)

    def latex(self, at: str | None = None, group: str | None = None, metrics: Sequence[str] = ()) -> str:
        """Return the table of `status --latex`."""
        return View(at, group, _words(metrics, "metrics")).for_paper([self._refreshed()], paper.LATEX)

    def metrics(self) -> list[dict[str, Any]]:
        """Return a flat row for each job and step."""
        return frames.history(report.rows(self._refreshed()))

    def plot(
        self, metric: str | None = None, output: PathLike | None = None, group: str | None = None, smooth: float = 0
    ) -> Path:
        """Draw a metric's curves, or with `group` their means over that key. Return the picture's path."""
        from orchestrate.console import plot  # Late, as it imports numpy.

        return plot.draw(
            [self._folder], report.rows(self._refreshed()), metric, Path(output) if output else None, group, smooth
        )

    def clean(self) -> list[Path]:
        """Remove the completed jobs' checkpoints other than the last and the best, and return their paths."""
        if self._folder.is_copy():
            return list(map(Path, optional.remote.call_on_host(self._folder, "clean")))
        paths = cleaning.removable(self._folder, control.survey(self._folder))
        cleaning.remove(paths)
        return paths

    def best(self, metric: str, mode: str | None = None, at: str | None = None) -> Job:
        """Return the job with the best value of a metric, or of `result`. Completed jobs go before others."""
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
        failure = row["failure"] and _AttributeDict(row["failure"])
        values = {name: row[name] for name in ("number", "state", "overrides", "result", "metrics", "warnings")}
        return Job(
            **values,
            failure=failure,
            findings=list(map(_AttributeDict, row["findings"])),
            dir=Path(row["dir"]),
            parent=row["parent"] and Path(row["parent"]),
            _folder=self._folder,
        )


def _html_row(tag: str, cells: Iterable[str]) -> str:
    return "<tr>" + "".join(f"<{tag}>{html.escape(plain(cell))}</{tag}>" for cell in cells) + "</tr>"
