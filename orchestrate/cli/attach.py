"""The subcommand `attach`."""

import argparse

from orchestrate.cli.options import JOBS, RUN, count, option, subcommand
from orchestrate.console.screen import Screen
from orchestrate.runs import find


@subcommand(
    "open pdb in a rank that is paused at a breakpoint",
    RUN,
    JOBS,
    option("-r", "--rank", type=count, metavar="N", help="the rank to debug (default: the one that paused first)"),
)
def do_attach(options: argparse.Namespace) -> int:
    from orchestrate.console import attaching

    found, pause = attaching.choose(find.find(options.run), options.job, options.rank)
    said = {
        attaching.End.RESUMED: "continues",
        attaching.End.STILL_PAUSED: "is still paused. `attach` returns to it, and `continue` resumes it",
        attaching.End.QUIT: "has left the debugger, and its job fails",
        attaching.End.GONE: "has ended, or is no longer paused",
    }
    Screen().say(f"rank {pause.rank} {said[attaching.attach(found, pause)]}")
    return 0
