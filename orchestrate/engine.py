"""Entry point of the helper processes and the ranks: `python engine.py ROLE ARGS...`.

Run by its path, so that a helper uses the copy of the package that started it, or a snapshot's.
"""

import os
import sys


def main(role: str, *args: str) -> int:
    from orchestrate.util import environment

    os.environ.pop(environment.WANDB_SERVICE, None)  # A helper may outlive its launcher, and may run the program.
    if role == "queue":
        from orchestrate.backends.local import command_queue

        return command_queue.main(warm=args[0] == "warm")
    if role == "batch":  # This command stands where submitit puts `python`, and its folder is the last argument.
        from submitit.core.submission import process_job

        process_job(args[-1])
        return 0
    if role == "pool":
        from orchestrate.backends.slurm.packing import pool_queue

        return pool_queue.main(*args)
    if role == "keeper":
        from orchestrate.backends.slurm import keeper

        return keeper.main(*args)
    if role == "feed":
        from orchestrate.backends.slurm import feeder

        return feeder.main(*args)
    if role == "serve":
        from orchestrate.study import entry

        return entry.child_main()
    if role == "stage":
        from orchestrate.study import waiter

        return waiter.main(*args)
    if role == "notify":
        from orchestrate.study import notifying

        return notifying.main(*args)
    if role == "store":
        from orchestrate.supervisor import store

        return store.serve(int(args[0]))
    if role == "send":
        from orchestrate.trackers import sender

        return sender.main(*args)
    if role == "workers":
        from orchestrate.workers import server

        return server.main(*args)
    if role == "rank":
        from orchestrate.rank import rank

        rank.start_cold(int(args[0]))
    from orchestrate.guard import guard

    return guard.main(*args)


if __name__ == "__main__":
    here, library = os.path.dirname(os.path.realpath(__file__)), os.path.dirname(os.__file__)
    search_path = [entry for entry in sys.path if entry != here]
    sys.path = [library, os.path.dirname(here), *search_path]  # A `random.py` on PYTHONPATH is not meant for us.
    import orchestrate  # noqa: F401

    del sys.path[1]  # That folder may be the user's project, whose modules must not shadow ours or torch's.
    from orchestrate.util.processes import BecomeRank

    try:
        code = main(*sys.argv[1:])
        sys.stderr.flush()
        os._exit(code)  # Tearing torch down takes half a second.
    except BecomeRank as request:
        rank = request.rank
    with rank:  # When this block is left, Python ends the process just as it ends any program.
        rank.run()
