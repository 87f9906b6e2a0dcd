"""A shell on a real terminal, at which a test types."""

import contextlib
import fcntl
import os
import re
import select
import subprocess
import sys
import termios
import time

from harness import ROOT

PROMPT = "ready> "
_CONTROL = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]|\r")


class Shell:
    def __init__(self, project, *before):
        """`before` is a command that starts the shell, such as salloc."""
        self._keys, terminal = os.openpty()
        self._unread = ""
        self._process = subprocess.Popen(
            [*before, "bash", "--norc", "--noediting", "-i"],
            stdin=terminal,
            stdout=terminal,
            stderr=terminal,
            cwd=project.path,
            env=project.env | {"PS1": PROMPT, "TERM": "xterm", "HISTFILE": os.devnull},
            start_new_session=True,
            preexec_fn=lambda: fcntl.ioctl(0, termios.TIOCSCTTY),
        )
        os.close(terminal)
        self.until(PROMPT)
        self.run(f'orchestrate() {{ {sys.executable} {ROOT}/launch.py "$@"; }}')

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with contextlib.suppress(OSError):
            self.type("exit\n")
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(10)
        os.close(self._keys)
        self._process.wait(30)

    def type(self, keys):
        os.write(self._keys, keys.encode())

    def until(self, text, timeout=120):
        """Return what has been shown since the last call, up to that text."""
        deadline = time.monotonic() + timeout
        while text not in _CONTROL.sub("", self._unread):
            assert time.monotonic() < deadline, f"{text!r} has not come:\n{self._unread}"
            if select.select([self._keys], [], [], 0.2)[0]:
                self._unread += os.read(self._keys, 1 << 16).decode(errors="replace")
        shown, _, self._unread = _CONTROL.sub("", self._unread).partition(text)
        return shown

    def run(self, line, until=PROMPT):
        self.type(line + "\n")
        return self.until(until)

    def status(self):
        return int(self.run("echo status=$?").rpartition("status=")[2])
