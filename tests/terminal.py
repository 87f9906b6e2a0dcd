"""A real terminal for a command, with an emulator that says what is on its screen."""

import contextlib
import fcntl
import os
import pty
import select
import struct
import subprocess
import termios
import time

import pyte

DOWN = "\x1b[B"
END = "\x1b[F"
ESCAPE = "\x1b"
ENTER = "\r"


class Terminal:
    def __init__(self, command, cwd, env, columns=80, lines=24):
        self.screen = pyte.Screen(columns, lines)
        self.written = b""
        self._stream = pyte.ByteStream(self.screen)
        self._ours, self._theirs = pty.openpty()
        self.resize(columns, lines)
        self.modes = termios.tcgetattr(self._theirs)
        env = {name: value for name, value in env.items() if name not in ("COLUMNS", "LINES")}
        self.process = subprocess.Popen(
            ["setsid", "--ctty", *map(str, command)],
            cwd=cwd,
            env=env | {"TERM": "xterm-256color"},
            stdin=self._theirs,
            stdout=self._theirs,
            stderr=self._theirs,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        self.hang_up()
        os.close(self._theirs)

    def hang_up(self):
        if self._ours is not None:
            os.close(self._ours)
        self._ours = None

    @property
    def text(self):
        return "\n".join(line.rstrip() for line in self.screen.display)

    def line_with(self, text):
        return next(line for line in self.text.split("\n") if text in line)

    def resize(self, columns, lines):
        self.screen.resize(lines, columns)
        fcntl.ioctl(self._ours, termios.TIOCSWINSZ, struct.pack("4H", lines, columns, 0, 0))

    def press(self, keys):
        os.write(self._ours, keys.encode())

    def read(self, seconds):
        """Take in what comes within that time, up to the first pause."""
        with contextlib.suppress(OSError):
            while select.select([self._ours], [], [], seconds)[0]:
                data = os.read(self._ours, 1 << 16)
                self.written += data
                self._stream.feed(data)
                seconds = 0.02

    def until(self, condition, what, timeout=60):
        deadline = time.monotonic() + timeout
        while not condition():
            assert time.monotonic() < deadline, f"timed out waiting for {what}:\n{self.text}"
            self.read(0.1)

    def shows(self, *texts):
        self.until(lambda: all(text in self.text for text in texts), texts)

    def hides(self, text):
        self.until(lambda: text not in self.text, f"{text!r} to go")

    def ends(self):
        """Return the exit status, once the terminal is as the command has found it."""
        self.until(lambda: self.process.poll() is not None, "its end")
        self.read(0)
        assert termios.tcgetattr(self._theirs) == self.modes
        assert self.written.rfind(b"\x1b[?1049l") >= self.written.rfind(b"\x1b[?1049h")
        return self.process.returncode
