"""Keeps the death of W&B's service process from ending the program.

Slurm's SIGTERM reaches every process of a job. The service ends at once, and the next `wandb.log` would raise before
the program has saved. Every call that only sends goes through the private methods that are wrapped here.
"""

import functools
import importlib
from typing import Any

from orchestrate.job.rank import stop_signal
from orchestrate.util import caveats, patching


def install(is_always_excused: bool) -> None:
    """Unless W&B is the job's tracker, only an interruption excuses the failure."""

    def find(module: str, name: str) -> Any:
        return getattr(importlib.import_module(f"wandb.sdk.{module}"), name)

    errors = (ConnectionError, find("mailbox.mailbox", "MailboxClosedError"), find("mailbox", "HandleAbandonedError"))
    excused = functools.partial(_excused, errors, is_always_excused)
    methods = [
        (find("interface.interface_sock", "InterfaceSock"), "_publish"),
        (find("wandb_run", "Run"), "_finish"),
        (find("lib.service.service_connection", "ServiceConnection"), "teardown"),
    ]
    patching.wrap_all((owner, name, excused) for owner, name in methods)


def _excused(errors: tuple[type[Exception], ...], is_always: bool, original: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    except errors:
        if not (is_always or stop_signal.explains_an_error()):
            raise
        caveats.warn("W&B's service has ended, so W&B lacks what this attempt logged from then on")
        return None
