"""`orchestrate` and `python launch.py`: a verb, or a launch."""

import os
import sys

from orchestrate import interrupts
from orchestrate.cli import flags
from orchestrate.errors import exit_on_refusal


def main() -> None:
    options = flags.parse(sys.argv[1:])
    interrupts.note_them()
    try:
        with exit_on_refusal():
            if options.verb is None:
                from orchestrate.cli.launch import launch as command
            elif options.verb == "doctor":
                from orchestrate.cli.doctor import doctor as command
            elif options.verb == "resume":
                from orchestrate.cli.resume import resume as command
            else:
                from orchestrate.cli.verbs import run_verb as command
            code = command(options)
            sys.stdout.flush()
    except KeyboardInterrupt:
        code = 130
    except BrokenPipeError:  # `status | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 0
    sys.exit(code)
