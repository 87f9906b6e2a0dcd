"""`watch` without a terminal: the table of `status`, again whenever it has changed, until the runs have ended."""

import math
import sys
import time

from orchestrate.console import report, tables
from orchestrate.console.screen import Screen
from orchestrate.console.watch.selection import Runs
from orchestrate.util.words import plain

_PAUSE_S = 1
_PROGRESS_EVERY_S = 10  # A job's new state shows at once, and its progress so often.
_LINES_PER_S = 20  # A long table comes less often.
_ANSWER_S = 60


def follow(runs: Runs) -> None:
    screen = Screen(is_the_result=True)
    printed_states = None
    printed_at = -math.inf
    while True:
        runs.refresh(patience_s=_ANSWER_S)
        if runs.is_looking:
            continue
        is_live = any(each.is_live() and not each.run.is_gone() for each in runs.watched)
        if not is_live:  # A sweeper may have added its last jobs since.
            runs.refresh(patience_s=_ANSWER_S)
        states = [each.state(number) for each in runs.watched for number in each.statuses]
        waited_s = time.monotonic() - printed_at
        has_news = states != printed_states or ("running" in states and waited_s >= _PROGRESS_EVERY_S)
        if (has_news and waited_s >= len(states) / _LINES_PER_S) or not is_live:
            screen.table(_tables(runs) + "\n" * is_live, "out")
            printed_states = states
            printed_at = time.monotonic()
        if not is_live:
            return
        time.sleep(_PAUSE_S)


def _tables(runs: Runs) -> str:
    parts = [time.strftime("%Y-%m-%d %H:%M:%S"), *map(plain, runs.notes())]
    for each in runs.watched:
        rows = [] if each.problem else list(map(each.row, each.statuses))
        if rows:
            parts += [report.headline(each.run, rows), tables.results(rows, sys.stdout)]
    return "\n".join(parts)
