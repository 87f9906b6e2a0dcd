"""The remote shell that rsync is given: runs ssh, and drops what an rc file prints, which would break rsync's protocol.

`cat` cannot do the copying: openrsync gives its shell a non-blocking socket. A script, which imports nothing of ours.
"""

import os
import select
import signal
import subprocess
import sys

BEGINS = "orchestrate: rsync begins"  # The host prints this line just before its rsync starts.
SSH_STATUS = "ssh has exited with status "  # rsync's own status does not tell a lost connection from other faults.


def main(ssh: list[str]) -> int:
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    with subprocess.Popen(ssh, stdout=subprocess.PIPE, bufsize=0) as process:
        assert process.stdout
        for line in process.stdout:
            if line == f"{BEGINS}\n".encode():
                break
        while data := process.stdout.read(1 << 18):
            _write(memoryview(data))
    if process.returncode:
        print(f"{SSH_STATUS}{process.returncode}", file=sys.stderr, flush=True)
    return process.returncode


def _write(data: memoryview) -> None:
    while data:
        try:
            data = data[os.write(1, data) :]
        except BlockingIOError:
            select.select([], [1], [])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
