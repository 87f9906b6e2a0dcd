"""Runs in the guard: turns lines of its rank's output into metrics, by `hydra.launcher.metric_patterns`."""

import contextlib
import json
import re
import time
from pathlib import Path

from orchestrate.runs import files

_CHUNK = 1 << 20


class Scraper:
    def __init__(self, patterns: list[str], logs: list[Path], metrics_file: Path, attempt: int) -> None:
        self._patterns, self._metrics_file = list(map(re.compile, patterns)), metrics_file
        self._attempt = attempt
        self._offsets = dict.fromkeys(logs, 0)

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
                rows = [row for line in data[:end].decode(errors="replace").splitlines() if (row := self._row(line))]
                if rows:
                    files.append(self._metrics_file, "\n".join(rows))

    def _row(self, line: str) -> str | None:
        values: dict[str, float] = {}
        for match in filter(None, (pattern.search(line) for pattern in self._patterns)):
            for name, text in match.groupdict().items():
                with contextlib.suppress(ValueError, TypeError):  # The group is empty, or holds no number.
                    values[name] = int(text) if text and text.isdecimal() else float(text)
        row = {"step": values.pop("step", None), "metrics": values, "time": time.time(), "attempt": self._attempt}
        return json.dumps(row) if values else None
