"""Lends the laptop's terminal to a full-screen command on the host, which has only pipes."""

import contextlib
import os
import signal
import termios
import tty
from collections.abc import Callable, Iterator

# Leaves the second screen, shows the cursor, and turns off the reports of keys, focus, pastes and sizes.
_AS_A_SHELL_EXPECTS = b"\x1b[<u\x1b[?1049l\x1b[?25h\x1b[?7h\x1b[?1004l\x1b[?2004l\x1b[?2048l"


@contextlib.contextmanager
def lent(send: Callable[[bytes], None]) -> Iterator[None]:
    """Keys pass as they are typed. A new size goes to the command's input too, in the form of a terminal's report."""

    def report_size(*_: object) -> None:
        size = os.get_terminal_size(1)
        send(f"\x1b[48;{size.lines};{size.columns};0;0t".encode())

    before = termios.tcgetattr(0)
    handler = signal.signal(signal.SIGWINCH, report_size)
    tty.setcbreak(0)  # Ctrl-C stays a signal, so that it also works when the host does not answer.
    modes = termios.tcgetattr(0)
    modes[tty.IFLAG] &= ~(termios.ICRNL | termios.IXON)
    modes[tty.CC][termios.VSUSP] = bytes([os.fpathconf(0, "PC_VDISABLE")])
    termios.tcsetattr(0, termios.TCSANOW, modes)
    try:
        yield
    finally:
        signal.signal(signal.SIGWINCH, handler)
        with contextlib.suppress(termios.error):  # The terminal has been closed.
            termios.tcsetattr(0, termios.TCSAFLUSH, before)


def reset() -> None:
    """Undo what a command has done to the screen, as its connection has ended before it could."""
    with contextlib.suppress(OSError):
        os.write(1, _AS_A_SHELL_EXPECTS)
