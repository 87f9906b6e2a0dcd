"""Stands in for NFS, which this needs no kernel module for: each host sees a folder through its own FUSE cache.

The times are NFS's shortest defaults. A name that was missing stays so for 30 s, and sizes are kept for 3 s.
"""

import contextlib
import os
import subprocess
from pathlib import Path

from harness import wait_for


@contextlib.contextmanager
def shared(folder):
    """Yield each host's file server process. `login` is this host."""
    entries = {"login": []}
    for node in ("node1", "node2"):
        pid = Path(os.environ["TEST_CLUSTER"], f"run/{node}.pid").read_text().strip()
        entries[node] = ["nsenter", "--target", pid, "--mount"]
    with contextlib.ExitStack() as stack:
        yield {host: stack.enter_context(_mounted(str(folder), enter)) for host, enter in entries.items()}


@contextlib.contextmanager
def _mounted(folder, enter):
    options = "negative_timeout=30,entry_timeout=3,attr_timeout=3"
    with subprocess.Popen([*enter, "bindfs", "-f", "-o", options, folder, folder]) as server:
        try:
            wait_for(lambda: f" {folder} fuse" in Path(f"/proc/{server.pid}/mounts").read_text(), "the mount")
            yield server
        finally:
            subprocess.run(["nsenter", "--target", str(server.pid), "--mount", "umount", "--lazy", folder], check=False)
            server.kill()
