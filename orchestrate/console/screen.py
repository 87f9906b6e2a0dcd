"""The launcher's stdout and stderr, and on a terminal, a few lines under them that update in place."""

import io
import os
import re
import shutil
import sys
from typing import TextIO

from orchestrate.util.errors import Refused
from orchestrate.util.words import plain

_COLOURS = (36, 35, 32, 33, 34)
_STYLE = re.compile(r"\x1b\[[0-9;:]*[mK]|\x1b\(B|\x1b\]8;[^\x07\x1b\n]*(\x07|\x1b\\)")
_MOVEMENT = re.compile(r"\x1b(?!\[[0-9;]*m)(\[[0-9;?]*[A-Za-z]|\][^\x07\n]*\x07?)?")


def without_colours(text: str) -> str:
    """Remove the codes with which a library has made its message bold, coloured or a link."""
    return _STYLE.sub("", text)


class Screen:
    gives_advice = True  # False in a process whose caller is a program, which types no commands.

    def __init__(self, is_the_result: bool = False) -> None:
        """A launch survives without its console. But where the output `is_the_result`, its loss is an error."""
        self._is_the_result = is_the_result
        self._streams = {"out": sys.stdout, "err": sys.stderr}
        dumb = os.environ.get("TERM") == "dumb"
        self._terminal = {name: stream.isatty() and not dumb for name, stream in self._streams.items()}
        self._live: list[str] = []
        self._topics: set[str] = set()
        self.is_terminal = self._terminal["err"]

    def lines(self, stream: str, label: str, rank: int, text: str) -> None:
        """`text` is whole lines."""
        prefix = self._paint(stream, f"[{label}]", _COLOURS[rank % len(_COLOURS)]) + " "
        if self._terminal[stream] and "\x1b" in text:  # A rank may colour its lines, but not move over others'.
            text = _MOVEMENT.sub("", text)
        self._write(stream, prefix + text[:-1].replace("\n", "\n" + prefix) + "\n")

    def say(self, text: str, alarm: bool = False) -> None:
        """Print the launcher's own words. With `alarm`, their first line stands out."""
        first, *rest = (plain(without_colours(line).expandtabs()) for line in text.split("\n"))
        self._write("err", "\n".join([self._paint("err", first, 31) if alarm else first, *rest, ""]))

    def say_once(self, topic: str, text: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            self.say(text)

    def advise(self, text: str) -> None:
        """Say which command to type next."""
        if self.gives_advice:
            self.say(text)

    def table(self, text: str, stream: str = "err") -> None:
        self._write(stream, text + "\n")

    def show_live(self, lines: list[str]) -> None:
        if not self.is_terminal or lines == self._live:
            return
        try:
            size = os.get_terminal_size(sys.stderr.fileno())
        except OSError:  # The terminal has hung up, or is a laptop's, whose size is in the environment.
            size = shutil.get_terminal_size()
        height = max(2, (size.lines or 24) // 2)
        shown = lines if len(lines) <= height else [*lines[: height - 1], lines[-1]]
        # With wrapping off, a line takes one row, however wide it is.
        rows = "".join(plain(without_colours(line)) + "\n" for line in shown)
        if shown != self._live:
            _put(self._streams["err"], f"{self._erase()}\x1b[?7l{rows}\x1b[?7h")
            self._live = shown

    def _erase(self) -> str:
        rows = len(self._live)
        self._live = []
        return f"\x1b[{rows}F\x1b[J" if rows else ""

    def _paint(self, stream: str, text: str, colour: int) -> str:
        if self._terminal[stream] and not os.environ.get("NO_COLOR"):
            return f"\x1b[{colour}m{text}\x1b[0m"
        return text

    def _write(self, stream: str, text: str) -> None:
        if self._live:
            _put(self._streams["err"], self._erase())
        error = _put(self._streams[stream], text)
        if error and self._is_the_result and stream == "out" and not isinstance(error, BrokenPipeError):
            raise Refused(f"the output is cut short: {error}. Send it somewhere else.")


def _put(stream: TextIO, text: str) -> OSError | None:
    try:
        if not text.isascii() and isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # The locale may lack some characters.
        stream.write(text)
        stream.flush()
    except OSError as error:  # Mostly the reader has gone, as in `| head -1`.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        return error
    return None
