"""Numbers, values and names as a person reads them."""

import difflib
import itertools
import json
import os
import re
import signal
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path


def _spans(numbers: Iterable[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(sorted(numbers)), lambda p: p[1] - p[0])]
    return ", ".join(str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Return words such as `rank 1`, or `ranks 0, 2-7`."""
    ordered = sorted(numbers)
    return f"{noun}{'' if len(ordered) == 1 else 's'} {_spans(ordered)}"


def some_of(names: Sequence[str]) -> str:
    """Return words such as `a and b`, or `a and 7 more`."""
    if len(names) > 2:
        return f"{names[0]} and {len(names) - 1} more"
    return " and ".join(names)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return ""
    minutes = int(seconds // 60 % 60)
    hours = int(seconds // 3600)
    if hours:
        return f"{hours}h{minutes:02}m"
    if minutes:
        return f"{minutes}m{int(seconds % 60):02}s"
    return f"{seconds:.0f}s"


def short(value: object, width: int) -> str:
    """Round and shorten a result or a metric, for a person."""
    rounded = json.loads(json.dumps(value), parse_float=_round)
    text = "" if value is None else json.dumps(rounded, ensure_ascii=False)
    return text if len(text) <= width else text[: width - 3] + "..."


def _round(text: str) -> float:
    number = float(text)
    return round(number) if 1e5 <= abs(number) < 1e15 else float(f"{number:.5g}")


def plain(text: str) -> str:
    """Return the text as one line that cannot steer a terminal."""
    return re.sub(r"[\x00-\x1f\x7f-\x9f\ud800-\udfff]", lambda match: repr(match[0])[1:-1], text)


def did_you_mean(word: str, choices: Iterable[str]) -> str:
    """Return a sentence to append to a message, or nothing."""
    nearest = difflib.get_close_matches(word, list(choices), n=1)
    return f" Did you mean '{nearest[0]}'?" if nearest else ""


def command_name() -> str:
    """Return the command as the user typed it. A launch replaces `sys.argv`, so that cannot tell."""
    if on_laptop := os.environ.get("ORCHESTRATE_COMMAND"):
        return on_laptop
    return "python launch.py" if any(Path(word).name == "launch.py" for word in sys.orig_argv[1:3]) else "orchestrate"


def how_ended(code: int) -> str:
    """`code` is a process's exit code, and negative for a signal."""
    if code >= 0:
        return f"exited with status {code}"
    if -code in list(signal.Signals):
        return f"was killed by {signal.Signals(-code).name}"
    return f"was killed by signal {-code}"
