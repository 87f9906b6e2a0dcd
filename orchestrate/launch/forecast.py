"""For `--dry-run`: finds out whether a program's ranks would start warm."""

import os
import pickle
import subprocess
import sys

from orchestrate.backends.protocol import Backend, WarmStart
from orchestrate.runs import starts
from orchestrate.runs.records import Job, Program
from orchestrate.util import environment, processes


def why_cold(job: Job, program: Program, backend: Backend) -> str | None:
    """Return the reason, if it lies in the program. That takes a new interpreter: this one may have run it."""
    if starts.ruled_out(job, program) or backend.why_cold(job):
        return None
    wanted = pickle.dumps(WarmStart(program, job.task, job.env))
    env = environment.without_stale(os.environ)
    done = subprocess.run(processes.engine_command("forecast"), input=wanted, capture_output=True, env=env)
    return done.stdout.decode(errors="replace") or None


def main() -> int:
    from orchestrate.backends import preload

    print(preload.forecast(pickle.load(sys.stdin.buffer)) or "", end="", flush=True)
    return 0
