"""The subcommand `hold`."""

import argparse
import sys

from orchestrate import optional
from orchestrate.cli.options import LAUNCHER_SETTINGS, launcher_overrides, option, size, subcommand
from orchestrate.launch.request import hold_request


@subcommand(
    "get a Slurm allocation, and keep it for launches with --in",
    option("--name", help="the name to give to --in and `cancel` (default: hold)"),
    size,
    LAUNCHER_SETTINGS,
    option("-cd", "--config-dir", metavar="DIR", help="also look in this folder for the file that site=NAME selects"),
    option("-g", "--grid", action="store_true", help=argparse.SUPPRESS),
)
def do_hold(options: argparse.Namespace) -> int:
    overrides = [*options.overrides, *launcher_overrides(options)]
    request = hold_request(options.name, overrides, options.config_dir, command=sys.argv[1:])
    code = optional.remote.launch_for_command(request, options.on)
    if code is not None:
        return code
    from orchestrate.launch import entry

    entry.serve(request)
    return 0
