"""Whether this process is safe to fork: no other thread exists, so no lock can be held, and CUDA is untouched."""

import sys
import threading
import time

from orchestrate.util import processes, procfs

fork_lock = threading.Lock()  # The probe works under it too, so that a child finds the probe at rest.
_harmless_threads: set[int] = set()


def expect_threads() -> None:
    """The threads so far are our probe and idle pools that know about fork."""
    _harmless_threads.update(procfs.native_threads())


def is_clean() -> bool:
    torch = sys.modules.get("torch")
    if threading.active_count() > 1 or (torch and torch.cuda.is_initialized()):
        return False
    if procfs.native_threads() - _harmless_threads:  # OpenBLAS ends its threads at a fork; others stay.
        processes.wait_for(processes.fork(lambda: 0))
        time.sleep(0.005)
    return not procfs.native_threads() - _harmless_threads
