"""The subcommand `watch`."""

import argparse
import os

from orchestrate.cli.options import option, subcommand
from orchestrate.runs import find


def has_terminal() -> bool:
    """Textual draws on stderr."""
    return all(map(os.isatty, (0, 1, 2))) and os.environ.get("TERM") != "dumb"


@subcommand(
    "show a live dashboard of progress, curves, output and failures",
    option("runs", nargs="*", metavar="run", help="the runs' folders or names (default: all runs that have not ended)"),
    option("-m", "--metric", help="the metric to plot at first (default: a loss)"),
)
def do_watch(options: argparse.Namespace) -> int:
    from orchestrate.console.watch import plain
    from orchestrate.console.watch.selection import Runs

    if not options.runs:
        find.find(None)  # There may be no run at all.
    runs = Runs(list({run.path: run for run in map(find.find, options.runs)}.values()))
    if not (has_terminal() or "has_laptops_terminal" in options):
        plain.follow(runs)
        return 0
    from orchestrate.console.watch.app import Watch
    from orchestrate.console.watch.board import Board

    board = Board(runs)
    app = Watch(board, options.metric)
    try:
        app.run(mouse=False)  # The mouse still selects text.
    finally:
        board.close()
    return app.return_code or 0
