"""All that the core calls of the checks. It stays light, as every rank, guard and supervisor imports it."""

import functools
from collections.abc import Callable

from orchestrate.checks.reports import Inbox
from orchestrate.checks.supervisor.monitor import Monitor
from orchestrate.runs.records import Job
from orchestrate.util import patching

__all__ = ["Inbox", "Monitor", "attach", "conclude"]

_at_the_end: list[Callable[[], None]] = []


def attach(job: Job) -> None:
    """Hook into torch once the program has imported it. The rank calls this before the program starts."""

    def install() -> None:
        from orchestrate.checks.rank import hooks

        _at_the_end.append(hooks.install(job.settings.checks_on, job.size.ranks))

    if job.settings.checks_on:
        patching.after_import("torch", functools.partial(patching.attempt, "the training checks", install))


def conclude() -> None:
    """Report what has held until the end. The rank calls this if its program has ended without an error."""
    while _at_the_end:
        _at_the_end.pop()()
