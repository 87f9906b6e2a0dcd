"""The subcommands that read and tidy results. None unpickles anything."""

import argparse
import fnmatch
import itertools
import json
import math
import shlex
import sys
import textwrap
import time
from collections import Counter
from pathlib import Path
from typing import Any

from orchestrate import optional
from orchestrate.backends import control
from orchestrate.cli.options import JOBS, JSON, RUN, RUNS, one_of, option, subcommand, switch
from orchestrate.console import activity, frames, holds, paper, report, tables
from orchestrate.console.groups import SEED
from orchestrate.console.screen import Screen
from orchestrate.console.views import View
from orchestrate.runs import cleaning, find
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import State
from orchestrate.util.errors import Refused
from orchestrate.util.words import plain

_RECENT_RUNS = 20
_LONGEST_COMMAND = 300
_SMOOTHING = "0.9"
_CSV = switch("--csv", help="print CSV")
_FORMAT = one_of(JSON, _CSV)
_GROUP = option(
    "--group",
    nargs="?",
    const=SEED,
    action="append",
    default=[],
    metavar="A,B",
    help=f"average the jobs that differ only in these settings, or in {SEED} if you name none",
)


def _states(text: str) -> list[str]:
    known = [*(state.value for state in State), activity.STALLED, activity.PAUSED]
    for word in set(text.split(",")) - set(known):
        raise argparse.ArgumentTypeError(f"there is no state {word!r}. Choose from: {', '.join(known)}")
    return text.split(",")


_STATE = option(
    "--state", type=_states, default=[], metavar="A,B", help="show only those in these states, such as failed,running"
)


def _print(text: str) -> None:
    Screen(is_the_result=True).table(text, "out")


def _say_warnings(jobs: list[report.Row]) -> None:
    for line in tables.warnings(jobs):
        Screen().say(line)


def _runs(words: list[str]) -> list[RunFolder]:
    runs = {}
    for word in words or [None]:  # type: ignore[list-item]
        run = find.find(word)
        runs[run.path] = run
        older = len(find.matching(word)) - 1
        if older:
            Screen().say(f"{word} is {run}; {older} older run(s) have that name too. `list` shows them.")
    return list(runs.values())


def _runs_and_keys(options: argparse.Namespace) -> tuple[list[RunFolder], str]:
    """`--group` takes the word after it, which may have been meant as the run."""
    words = list(options.runs)
    keys = []
    for word in options.group:
        if _means_run(word, words):
            words.insert(0, word)
            keys.append(SEED)
        else:
            keys.append(word)
    return _runs(words), ",".join(keys)


def _means_run(word: str, other_runs: list[str]) -> bool:
    if word == SEED:
        return False
    named = find.matching(word)
    if not named:
        return False
    runs = list(map(find.find, other_runs)) or [find.find(None)]
    if word not in report.overridden_keys([row for run in runs for row in report.rows(run)]):
        return True
    if other_runs or SEED not in report.overridden_keys(report.rows(named[0])):
        return False
    Screen().say(
        f"{word} was read as a run's name. To average over that setting, name the run first: {word} --group {word}"
    )
    return True


@subcommand(
    "show a run's jobs, results and metrics",
    RUNS,
    one_of(
        JSON,
        _CSV,
        switch("--markdown", help="print a Markdown table, with the best values in bold"),
        switch("--latex", help="print a LaTeX table, with the best values in bold"),
    ),
    JOBS,
    _STATE,
    _GROUP,
    option(
        "--metrics",
        type=lambda text: text.split(","),
        metavar="A,B",
        help="show only these metrics; add :min or :max to a name to say which value is best",
    ),
    option(
        "--at",
        metavar="WHEN",
        help=(
            "which value of each metric to show: last (the default), max, min, mean:N for the mean of the last N, or "
            "METRIC:min or METRIC:max for the values at the step where METRIC was best"
        ),
    ),
    option("--sort", metavar="METRIC", help="sort by this metric, or by `result`, smallest first"),
    switch("--descending", help="with --sort: put the largest first"),
    switch("--usage", help="show the cores, memory and GPUs that each job used, beside what it asked for"),
)
def do_status(options: argparse.Namespace) -> int:
    runs, over = _runs_and_keys(options)
    view = View(
        options.at, over, options.metrics or (), options.sort, options.descending, set(options.job or ()), options.state
    )
    if options.usage and (over or options.markdown or options.latex):
        raise Refused("--usage has a row for each job. Leave out --group, --markdown and --latex, or use --csv.")
    if options.markdown or options.latex:
        _print(view.for_paper(runs, paper.LATEX if options.latex else paper.MARKDOWN))
        return 0
    every = [row for run in runs for row in report.rows(run, options.at)]
    jobs, groups = view.of(every)
    if options.json:
        found = []
        for run in runs:
            about = report.about(run) | {"jobs": _of(run, jobs)}
            if over:
                about["groups"] = _of(run, groups)
            found.append(about)
        is_list = len(options.runs) > 1 or len(runs) > 1
        print(json.dumps(found if is_list else found[0], indent=1))
    elif options.usage and options.csv:
        frames.write_csv(frames.usage(jobs), sys.stdout)
    elif options.usage:
        headlines = [report.headline(run, _of(run, every)) for run in runs]
        _print("\n".join([*headlines, tables.usage(jobs, sys.stdout)]).strip())
    elif options.csv:
        frames.write_csv(frames.groups(groups) if over else frames.table(jobs), sys.stdout)
    else:
        headlines = [report.headline(run, _of(run, every)) for run in runs]
        table = tables.results(groups or jobs, sys.stdout, options.sort, has_all=bool(options.metrics))
        _print("\n".join([*headlines, table, *(tables.warnings(jobs) if groups else [])]).strip())
        for run in runs:
            for line in holds.lines(run.read().name, holds.about(run)):
                _print(line)
            for warning in report.driver_warnings(run):
                Screen().say(warning, alarm=True)
        if len(runs) == 1 and not options.at:
            best = report.best_of_search(runs[0], every)
            if best:
                _print(best)
    return 0


def _of(run: RunFolder, rows: list[report.Row]) -> list[report.Row]:
    return [row for row in rows if row["run"] == str(run.path)]


@subcommand("print the history of all metrics, as CSV or JSON", RUNS, _FORMAT)
def do_metrics(options: argparse.Namespace) -> int:
    jobs = [row for run in _runs(options.runs) for row in report.rows(run)]
    _say_warnings(jobs)
    rows = frames.history(jobs)
    if options.json:
        finite = [{k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in r.items()} for r in rows]
        print(json.dumps(finite))
    elif not rows:
        Screen().say("no job has logged a metric. Call orchestrate.log(step=..., loss=...).")
    else:
        frames.write_csv(rows, sys.stdout)
    return 0


@subcommand(
    "plot metrics against steps, epochs, time or a swept setting",
    RUNS,
    JOBS,
    _STATE,
    _GROUP,
    option(
        "-m",
        "--metrics",
        "--metric",
        action="append",
        default=[],
        metavar="A,B",
        help="the metrics to plot, each in its own panel (default: the first metric)",
    ),
    option(
        "--x",
        default="step",
        metavar="AXIS",
        help="the x axis: step (the default), epoch, time, another metric, or a swept setting",
    ),
    option(
        "--at", metavar="WHEN", help="when --x is a swept setting: which value of each job to plot, as in `status --at`"
    ),
    switch("--log-x", help="use a logarithmic x axis"),
    switch("--log-y", help="use logarithmic y axes"),
    option(
        "-o",
        "--output",
        metavar="FILE",
        help="the file to write (default: METRIC.png in the run folder, or here if that is read-only)",
    ),
    option(
        "--smooth",
        nargs="?",
        const=_SMOOTHING,
        default="0",
        metavar="AMOUNT",
        help=(
            f"smooth the curves: below 1, AMOUNT is the weight of an exponential moving average ({_SMOOTHING} if you "
            "give none); a whole number is how many points to average"
        ),
    ),
)
def do_plot(options: argparse.Namespace) -> int:
    from orchestrate.console.plots import figure  # Plotting imports numpy.

    try:
        smooth = float(options.smooth)
    except ValueError:  # `--smooth` has taken the word after it, which is a run.
        options.runs = [options.smooth, *options.runs]
        smooth = float(_SMOOTHING)
    runs, over = _runs_and_keys(options)
    jobs = [row for run in runs for row in report.rows(run, options.at)]
    request = figure.Request(
        options.metrics,
        options.x,
        over,
        smooth,
        options.at,
        options.log_x,
        options.log_y,
        options.job or (),
        options.state,
    )
    _say_warnings([row for row in jobs if not options.job or row["number"] in options.job])
    _print(plain(shown(figure.draw(runs, jobs, request, options.output and Path(options.output)))))
    return 0


@subcommand(
    "show how two jobs' configs, code and packages differ",
    option("first", metavar="JOB", help="a job's folder, or the run's name and the job's number, such as lr/0"),
    option("second", metavar="JOB", help="the job to compare it with"),
    JSON,
)
def do_diff(options: argparse.Namespace) -> int:
    from orchestrate.console import comparing
    from orchestrate.runs import identity

    found = comparing.differences(options.first, options.second)
    if options.json:
        print(json.dumps(comparing.as_json(found), indent=1))
        return 0
    lines = []
    for part in ("config", "packages"):
        if found[part]:
            lines.append(f"{part}:")
        lines += [
            f"  {key}: {identity.in_words(old)} -> {identity.in_words(new)}" for key, (old, new) in found[part].items()
        ]
    if found["code"]:
        lines.append("code:")
    for name, patch in found["code"].items():
        lines += [f"  {name}", *textwrap.indent(patch.expandtabs(), "    ").splitlines()]
    same = "nothing on record differs" if found["unknown"] else "their configs, code and packages are the same"
    _print("\n".join(map(plain, [*(lines or [same]), *found["unknown"]])))
    return 0


@subcommand(
    "show a run's size, and remove completed jobs' intermediate checkpoints",
    RUN,
    switch("-y", "--yes", help="remove the checkpoints without asking"),
)
def do_clean(options: argparse.Namespace) -> int:
    run = find.find(options.run)
    paths = cleaning.removable(run, control.survey(run))
    _print(f"{plain(str(run))} takes {_size(cleaning.size(run.path))}")
    if not paths:
        _print("it has no intermediate checkpoint of a completed job")
        return 0
    count = sum(path.is_file() for path in paths)
    size = _size(sum(map(cleaning.size, paths)))
    _print(f"{count} intermediate checkpoint(s) of completed jobs take {size}. The last and the best ones stay.")
    if not options.yes:
        print("Remove them? [y/N] ", end="", flush=True)
        if sys.stdin.readline().strip().lower() not in ("y", "yes"):
            _print("nothing was removed. --yes removes them without asking")
            return 0
    cleaning.remove(filter(set(paths).__contains__, cleaning.removable(run, control.survey(run))))
    _print(f"removed them; the run takes {_size(cleaning.size(run.path))}")
    return 0


def _size(count: int) -> str:
    scale, unit = next((each for each in ((1e9, "GB"), (1e6, "MB")) if count >= each[0]), (1e3, "kB"))
    return f"{count / scale:.1f} {unit}"


@subcommand(
    "list recent runs",
    option("words", nargs="*", metavar="NAME", help="list only runs whose name contains this; * and ? are wildcards"),
    option("--name", help="the same as giving NAME as an argument"),
    _STATE,
    switch("--all", help=f"list all runs, not only the latest {_RECENT_RUNS}"),
    JSON,
)
def do_list(options: argparse.Namespace) -> int:
    words = [*options.words, *filter(None, [options.name])]
    named = (run for run in find.recent() if not words or any(_fits(find.name_of(run), word) for word in words))
    wanted = (run for run in map(_listed, named) if not options.state or _has_state(run, options.state))
    runs = list(itertools.islice(wanted, None if options.all else _RECENT_RUNS))
    if options.json:
        print(json.dumps(runs, indent=1))
        return 0
    table = [["name", "started", "jobs", "folder", "command"]]
    for run in runs:
        if run["error"]:
            table.append(["?", "", "unreadable: `status` says why", shown(Path(run["dir"])), ""])
        else:
            started = time.strftime("%Y-%m-%d %H:%M", time.localtime(run["created"]))
            states = ", ".join(f"{count} {state}" for state, count in run["states"].items()) or "no jobs"
            stage = run["stage"]
            if stage and not run["states"]:
                states = stage["state"]
            states += f" ({run['stalled']} stalled)" if run["stalled"] else ""
            states += f" on {run['host']}" if run["host"] else ""
            command = tables.cut(shlex.join(run["command"]), _LONGEST_COMMAND)
            table.append([run["name"], started, states, shown(Path(run["dir"])), command])
    if runs:
        notes = [plain(f"{run['name']}: {run['stage']['note']}") for run in runs if run.get("stage")]
        notes += [line for run in runs for line in holds.lines(run["name"], run.get("hold"))]
        _print("\n".join([tables.render(table, sys.stdout), *notes]))
    else:
        what = "no such run" if words or options.state else "no run"
        _print(f"{what} was launched from this directory")
    return 0


def _has_state(run: dict[str, Any], states: list[str]) -> bool:
    if run["stalled"] and activity.STALLED in states:
        return True
    may_be_paused = activity.PAUSED in states and State.RUNNING.value in run["states"]
    if may_be_paused and any(row["paused"] for row in report.rows(RunFolder(run["dir"]))):
        return True
    return any(state in states for state in [*run["states"], (run.get("stage") or {}).get("state")])


def _fits(name: str, word: str) -> bool:
    return word in name or fnmatch.fnmatchcase(name, word)


def _listed(run: RunFolder) -> dict[str, Any]:
    try:
        statuses = report.statuses(run)
        states = Counter(each.state.value for each in statuses)
        found = {
            "host": optional.remote.host_of(run),
            "states": states,
            "stalled": sum(each.is_stalled for each in statuses),
        }
        return report.about(run) | found | {"error": None}
    except (Refused, OSError) as error:
        unknown = {"name": None, "dir": str(run.path), "created": None, "host": None}
        return {**unknown, "states": {}, "stalled": 0, "error": str(error)}
