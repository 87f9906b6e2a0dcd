"""`orchestrate` and `python launch.py`: a subcommand, or a launch."""

import os
import signal
import sys

from orchestrate import optional
from orchestrate.cli import flags
from orchestrate.util import interrupts, system
from orchestrate.util.errors import exit_on_refusal

FROM_LAPTOP = "--from-laptop="  # Only `--on` gives the command this flag, on the host, with its version.


def main() -> None:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # Were it ignored, we could not learn how a child has ended.
    interrupts.note_them()
    code = 0
    try:
        code = _serve(sys.argv[1:])
        sys.stdout.flush()
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:  # The reader has gone, as in `status | head`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    sys.exit(code)


def _serve(argv: list[str]) -> int:
    if argv and argv[0].startswith(FROM_LAPTOP):
        return optional.remote.serve_laptop(argv)
    options = flags.parse(argv)
    if options.subcommand:
        with exit_on_refusal():
            if optional.remote.is_local(argv, options):
                return int(options.subcommand(options))
            return optional.remote.run_subcommand(argv, options)
    request = flags.request_of(options)
    if options.on is not None or request.earlier_runs or not system.IS_LINUX:
        with exit_on_refusal():
            code = optional.remote.launch_for_command(request, options.on)
        if code is not None:
            return code
    from orchestrate.launch import entry

    entry.serve(request)
    return 0
