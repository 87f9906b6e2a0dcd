"""Runs in the guard: turns lines of its rank's output into metrics, by `hydra.launcher.metric_patterns`."""

import contextlib
import json
import re
import signal
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from orchestrate.runs import files
from orchestrate.runs.folder import NOTES

_CHUNK = 1 << 20
_CPU_LIMIT_S = 2  # A pattern may compute for this long on one chunk, and a little more for each line.
_CPU_LIMIT_PER_LINE_S = 1e-4
_WITH_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


class Scraper:
    def __init__(self, patterns: list[str], logs: list[Path], metrics_file: Path, attempt: int) -> None:
        self._patterns = list(map(re.compile, patterns))
        self._metrics_file = metrics_file
        self._attempt = attempt
        self._offsets = dict.fromkeys(logs, 0)
        self._notes = logs[0].with_name(NOTES)
        self._warned_of = set[str]()

    def read(self, to_the_end: bool = False) -> None:
        """Take the whole lines that are new. With `to_the_end`, also a last one that has no newline."""
        for log in self._offsets:
            while data := files.read_bytes(log, self._offsets[log], _CHUNK):
                end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
                if (to_the_end and len(data) < _CHUNK) or (not end and len(data) == _CHUNK):
                    end = len(data)
                if not end:
                    break
                self._offsets[log] += end
                if rows := self._rows(data[:end].decode(errors="replace").splitlines()):
                    files.append(self._metrics_file, "\n".join(map(json.dumps, rows)))

    def _rows(self, lines: list[str]) -> list[dict[str, Any]]:
        texts: list[dict[str, str]] = [{} for _ in lines]
        for pattern in list(self._patterns):
            try:
                with _cpu_limit(_CPU_LIMIT_S + _CPU_LIMIT_PER_LINE_S * len(lines)):
                    for found, match in zip(texts, map(pattern.search, lines), strict=True):
                        if match:
                            found.update({name: text for name, text in match.groupdict().items() if text})
            except TimeoutError:
                self._patterns.remove(pattern)
                what = f"{pattern.pattern!r} takes too long on some line, so it records no more"
                self._warn(pattern.pattern, f"{what}. Avoid a repeat within a repeat, as in (a+)+")
        rows = (self._row(found) for found in texts if found)
        return [row for row in rows if row]

    def _row(self, texts: dict[str, str]) -> dict[str, Any] | None:
        """A line whose step cannot be read is left out, or its values would pass for another step's."""
        numbers = {name: _number(text) for name, text in texts.items()}
        values = {name: number for name, number in numbers.items() if number is not None}
        for name in texts.keys() - values.keys():
            self._warn(name, f"{name} has matched {texts[name]!r:.40}, which is not a number and is not recorded")
        step = values.pop("step", None)
        if not values or (step is None and "step" in texts):
            return None
        return {"step": step, "metrics": values, "time": time.time(), "attempt": self._attempt}

    def _warn(self, about: str, text: str) -> None:
        if about not in self._warned_of:
            self._warned_of.add(about)
            files.append(self._notes, f"warning: hydra.launcher.metric_patterns: {text}")


def _number(text: str) -> float | None:
    text = text.strip()
    if _WITH_THOUSANDS.fullmatch(text):
        text = text.replace(",", "")
    try:
        return int(text) if text.isdecimal() and len(text) < 100 else float(text)
    except ValueError:
        return None


@contextlib.contextmanager
def _cpu_limit(seconds: float) -> Iterator[None]:
    """Raise TimeoutError in the block once it has computed for that long. Only a signal interrupts `re`."""

    def give_up(*_: object) -> None:
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, give_up)
    signal.setitimer(signal.ITIMER_VIRTUAL, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
