"""Runs in a rank that has to import torch by itself: makes that as cheap as it can be, and says what it has cost."""

import contextlib
import os
import socket
import time
from collections.abc import Iterator

from orchestrate.job.patches import torch_hooks
from orchestrate.job.rank import teardown
from orchestrate.job.rank.program import Assignment
from orchestrate.runs import starts
from orchestrate.runs.records import Start
from orchestrate.util import patching


def expect_torch(assignment: Assignment, reason: str) -> None:
    job = assignment.job
    is_chosen = reason in (starts.UNSHARED, starts.ruled_out(job, assignment.program))
    speaks_for_all = assignment.number == 0 or reason.startswith(f"on rank {assignment.number},")
    pid = os.getpid()

    @contextlib.contextmanager
    def importing_torch() -> Iterator[None]:
        began = time.monotonic()
        if assignment.number == 0 and job.size.ranks > 1:
            _wake_store(assignment.variables)
        with teardown.importing_library():
            yield
        if speaks_for_all and not is_chosen and os.getpid() == pid:
            starts.note(assignment.folder, Start(False, reason, import_s=round(time.monotonic() - began, 1)))

    patching.during_import("torch", importing_torch)
    patching.during_import(torch_hooks.COMPILER, teardown.importing_library)


def _wake_store(variables: dict[str, str]) -> None:
    """The store is started by the first call to its port. It has torch to import too, which it then does meanwhile."""
    with contextlib.suppress(OSError, KeyError):  # `rank_variables=false` leaves no address.
        socket.create_connection((variables["MASTER_ADDR"], int(variables["MASTER_PORT"])), timeout=1).close()
