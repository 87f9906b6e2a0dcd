"""What the frameworks' callbacks share. No module here imports a framework before the program has."""

import functools
import os
import signal
import sys
import threading
from collections.abc import Mapping
from typing import Any

import torch.distributed as dist

from orchestrate.training import metrics, stopping
from orchestrate.util.activity import activity


def is_first_rank() -> bool:
    return os.environ.get("RANK", "0") == "0"


@functools.cache
def announce(framework: str) -> None:
    activity.framework_logs = True
    if is_first_rank():
        text = "saves when the job is stopped, and its metrics are recorded"
        print(f"{framework} {text} (hydra.launcher.frameworks=false turns that off)", file=sys.stderr)


def record(step: int | None, values: Mapping[str, Any]) -> None:
    """Log those values that are single numbers."""
    numbers = {}
    for name, value in values.items():
        if hasattr(value, "item") and getattr(value, "ndim", 0) == 0:
            value = value.item()
        if isinstance(value, int | float) and name not in activity.logged_names:
            numbers[str(name)] = value
    if numbers:
        metrics.write(step, numbers)


class StopWatch:
    """It listens for a stop during one training, unless the program sees to that itself."""

    def __init__(self) -> None:
        self._agreement = None
        self._handlers = {signum: signal.getsignal(signum) for signum in stopping.SIGNALS}
        is_own = any(
            callable(each) and "orchestrate." not in str(getattr(each, "__module__", ""))
            for each in self._handlers.values()
        )
        if not is_own and threading.current_thread() is threading.main_thread():
            self._agreement = stopping.Agreement(
                *((dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1))
            )
            self._ours = signal.getsignal(signal.SIGTERM)

    def take_sigterm_back(self) -> None:
        """Lightning's own handler starts a collective from inside the signal, and then leaves without saving."""
        if self._agreement:
            signal.signal(signal.SIGTERM, self._ours)

    def should_stop(self) -> bool:
        return bool(self._agreement and not stopping.is_in_use() and self._agreement.next_step())

    def close(self) -> None:
        if self._agreement and not (activity.told_to_stop or stopping.is_in_use()):
            self._agreement.leave()
            activity.asks_to_stop = self._agreement.is_signalled
            for signum, handler in self._handlers.items():
                signal.signal(signum, handler)
        self._agreement = None
