"""Cuts a stream of bytes into whole lines."""

LONGEST_LINE = 16 << 20  # A longer one is shown in pieces; the file has it whole.
_CURSOR_UP = b"\x1b[A"  # Nested tqdm bars write this.


class LineSplitter:
    def __init__(self) -> None:
        self._rest = bytearray()
        self._taken = ""  # The unfinished line has been shown like this, so it need not be again.

    def feed(self, data: bytes) -> str:
        """Return the lines that `data` completes, each with its newline. A redrawn line has its last state."""
        whole, newline, rest = data.rpartition(b"\n")
        if not newline:
            self._rest += rest
            if b"\r" in rest:  # A bar that never ends must not pile up.
                del self._rest[: max(0, self._rest.rstrip(b"\r ").rfind(b"\r"))]
            return self.close() if len(self._rest) > LONGEST_LINE else ""
        lines = self._rest + whole + newline
        self._rest = bytearray(rest)
        if b"\r" in lines:
            lines = bytearray(b"\n".join(map(_last_state, lines.split(b"\n"))))
        return self._not_taken(_text(lines))

    def close(self) -> str:
        """Return a last line that has no newline."""
        rest = _last_state(self._rest)
        self._rest = bytearray()
        return self._not_taken(_text(rest) + "\n" if rest else "")

    def take_unfinished(self) -> str:
        """Return the unfinished line as if it were whole, unless it has not changed since it was last taken."""
        text = self.unfinished + "\n"
        if text in ("\n", self._taken):
            return ""
        self._taken = text
        return text

    def _not_taken(self, lines: str) -> str:
        taken = self._taken
        self._taken = ""
        return lines.removeprefix(taken)

    @property
    def unfinished(self) -> str:
        return _text(_last_state(self._rest[-4096:]))

    @property
    def is_bar(self) -> bool:
        return b"\r" in self._rest[-4096:]


def _last_state(line: bytes | bytearray) -> bytes:
    if b"\r" not in line:
        return bytes(line)
    states = bytes(line).replace(_CURSOR_UP, b"").split(b"\r")
    return next((state for state in reversed(states) if state.strip()), b"")


def _text(data: bytes | bytearray) -> str:
    return data.decode(errors="backslashreplace")
