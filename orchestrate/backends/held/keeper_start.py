"""The start of a keeper, which srun runs for each launch on each of its nodes. Light to import.

The launch's `setup` lines have just run. The queue learns what they have left, and only if no keeper of that node can
serve the launch does this process become one.
"""

import json
import os
import shlex
import signal
import sys
from pathlib import Path

from orchestrate.backends.held.messages import Order, Setting
from orchestrate.util import processes, system
from orchestrate.util.channels import Channel

# srun's pipes move to these descriptors, out of the way of the `setup` lines.
READER = 40
WRITER = 41


def command(order: Order, job: list[int], setup: list[str]) -> list[str]:
    from orchestrate.backends.slurm import options

    engine = [order.python, *processes.engine_command("keeper-start", order.run, *job, package=Path(order.package))[1:]]
    lines = [f"exec {READER}<&0 {WRITER}>&1 </dev/null 1>&2", *options.setup_lines(setup), f"exec {shlex.join(engine)}"]
    return ["bash", "--norc", "-c", "\n".join(lines)]  # With sshd's variables, bash would read ~/.bashrc.


def own_setting(run: str, job: list[int]) -> Setting:
    return Setting(
        python=sys.executable,
        search_path=processes.own_search_path(),
        cwd=os.getcwd(),
        umask=system.umask(),
        limits=system.soft_limits(),
        env=dict(os.environ),
        package=str(processes.package_in_use()),
        run=run,
        job=job,
    )


def main(run: str, number: str, first_attempt: str) -> int:
    signal.pthread_sigmask(signal.SIG_BLOCK, system.WARNINGS)  # Slurm's warning would end a keeper.
    Channel(READER, WRITER).send(setting=own_setting(run, [int(number), int(first_attempt)]))
    with open(READER, "rb", buffering=0, closefd=False) as orders:  # The lines after this one are the keeper's.
        answer = orders.readline()
    if answer:
        id = json.loads(answer.partition(b" ")[2])["stay"]
        keeper = processes.engine_command("held-keeper", id, run, number, first_attempt)
        os.execv(keeper[0], keeper)
    return 0
