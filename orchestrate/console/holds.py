"""What `status` and `list` say of a hold."""

import math
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

from orchestrate.backends import control
from orchestrate.runs import holds
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import State
from orchestrate.util.words import duration, plain


def about(run: RunFolder) -> dict[str, Any] | None:
    """Return `hold` of the JSON. It is None unless the run is a hold that has its allocation now."""
    found = holds.holding(run)
    if found is None or control.survey(run)[0].state is not State.RUNNING:
        return None
    return {
        "size": found.size,
        "hosts": found.hosts,
        "seconds_left": _seconds_until(found.ends_at),
        "idle_seconds_left": _seconds_until(found.idle_ends_at and min(found.idle_ends_at, found.ends_at or math.inf)),
        "jobs": list(map(asdict, found.jobs)),
        "waiting": found.waiting,
    }


def _seconds_until(moment: float | None) -> int | None:
    return None if moment is None else max(0, round(moment - time.time()))


def lines(name: str, hold: dict[str, Any] | None) -> list[str]:
    if hold is None:
        return []
    left = "no time limit" if hold["seconds_left"] is None else f"{duration(hold['seconds_left'])} left"
    found = [f"{name} holds {hold['size']}, and has {left}"]
    for job in hold["jobs"]:
        found.append(f"  job {job['number']} of {shown(Path(job['run']))} runs on {', '.join(job['hosts'])}")
    if hold["waiting"]:
        found.append(f"  {hold['waiting']} more job(s) wait")
    if hold["idle_seconds_left"] is not None:
        found.append(f"  nothing runs in it, so it will be given back in {duration(hold['idle_seconds_left'])}")
    return list(map(plain, found))
