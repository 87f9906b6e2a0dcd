"""Entry point of the helper processes and the ranks: `python engine.py ROLE ARGS...`.

Run by its path, so that a helper uses the copy of the package that started it, or a run's own copy.
"""

import importlib
import operator
import os
import sys

# Each role's function takes the arguments as text, and returns the exit status. The manual has a picture.
ROLES = {
    "api": "launch.entry:serve_for_api",  # The command, as the Python API runs it.
    "wait": "driver.stage_start:attached",  # The command, while its stage waits.
    "forecast": "launch.forecast:main",  # The command, as it sends a scout for a dry run.
    "driver": "driver.loop:main",
    "queue": "backends.local.command_queue:main",
    "pool": "backends.slurm.packing.pool_queue:main",  # The queue of a packed allocation.
    "batch": "backends.slurm.batch:main",  # The supervisor of a Slurm job.
    "keeper": "backends.slurm.task:main",
    "held": "backends.held.queue:main",  # The queue of an allocation that is the user's own.
    "relay": "util.channels:relay",  # The command's far end, on a node.
    "keeper-start": "backends.held.keeper_start:main",
    "held-keeper": "backends.held.keeper:main",
    "store": "job.supervisor.store:main",
    "send": "optional:integrations.run_sender",
    "guard": "job.guard.guard:main",
    "service": "job.guard.service.guard:main",  # The guard of a service.
    "rank": "job.rank.rank:start_cold",
    "workers": "workers.server:main",
}


def main(role: str, *args: str) -> int:
    from orchestrate.util import environment

    os.environ.pop(environment.WANDB_SERVICE, None)  # A helper may outlive its launcher, and may run the program.
    module, _, function = ROLES[role].partition(":")
    code: int = operator.attrgetter(function)(importlib.import_module(f"orchestrate.{module}"))(*args)
    return code


if __name__ == "__main__":
    here = os.path.dirname(os.path.realpath(__file__))
    library = os.path.dirname(os.__file__)
    search_path = [entry for entry in sys.path if entry != here]
    sys.path = [library, os.path.dirname(here), *search_path]  # A `random.py` on PYTHONPATH is not meant for us.
    import orchestrate  # noqa: F401

    del sys.path[1]  # The folder may be the user's project, whose modules must not shadow ours or torch's.
    from orchestrate.util.become_rank import BecomeRank

    try:
        code = main(*sys.argv[1:])
        sys.stderr.flush()
        os._exit(code)  # Tearing torch down takes half a second.
    except BecomeRank as request:
        rank = request.rank
    with rank:  # When this block is left, Python ends the process just as it ends any program.
        rank.run()
