"""What `doctor` prints. `doctor --on` imports this on a laptop, which may lack psutil and torch."""

import json
from typing import NamedTuple

from orchestrate.console.screen import Screen

OK = "ok"
WARNING = "warning"
PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    level: str
    text: str


class Results:
    """Shows each finding as it comes or, as JSON, all at the end."""

    def __init__(self, as_json: bool) -> None:
        self._as_json = as_json
        self._findings: list[Finding] = []

    def add(self, *findings: Finding) -> None:
        self._findings += findings
        if not self._as_json:
            for level, text in findings:
                Screen().table(f"{level:8}" + text.replace("\n", "\n" + " " * 8), "out")

    def add_json(self, text: bytes | bytearray) -> None:
        """Take in what `doctor --json` has printed on another host."""
        levels = {level.lower(): level for level in (OK, WARNING, PROBLEM)}
        self.add(*(Finding(levels[each["level"]], each["message"]) for each in json.loads(text)["findings"]))

    def conclude(self) -> int:
        """Return the command's exit status."""
        is_ok = all(level != PROBLEM for level, _ in self._findings)
        if self._as_json:
            findings = [{"level": level.lower(), "message": text} for level, text in self._findings]
            print(json.dumps({"ok": is_ok, "findings": findings}, indent=1))
        return int(not is_ok)
