"""What `doctor` prints. `doctor --on` imports this on a laptop, which may lack psutil and torch."""

from typing import NamedTuple

from orchestrate.console.screen import Screen

OK = "ok"
WARNING = "warning"
PROBLEM = "PROBLEM"


class Finding(NamedTuple):
    level: str
    text: str


def show(findings: list[Finding]) -> None:
    for level, text in findings:
        Screen().table(f"{level:8}" + text.replace("\n", "\n" + " " * 8), "out")
