"""What the built-in task shows: a bar and a line an epoch on each rank, and metrics from rank 0."""

import atexit
import importlib.util
import sys
import time
from typing import Any

from orchestrate.training.group import Rank
from orchestrate.training.metrics import log


class Reporter:
    def __init__(self, me: Rank, total_steps: int) -> None:
        self._me, self._total = me, max(1, total_steps)
        self._drawn = 0.0
        self._board: Any = None
        if me.rank == 0 and importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(me.job_dir / "tensorboard"))
            atexit.register(self._board.close)

    def progress(self, step: int) -> None:
        if time.monotonic() - self._drawn > 0.2:
            self._drawn = time.monotonic()
            bar = "#" * (20 * step // self._total)
            sys.stdout.write(f"\r[{bar:20}] step {step}/{self._total}")

    def metrics(self, step: int, title: str, **values: float) -> None:
        print("\r" + "  ".join([title, *(f"{name} {value:.4f}" for name, value in values.items())]))
        if self._me.rank == 0:
            log(step=step, **values)
        for name, value in values.items() if self._board else ():
            self._board.add_scalar(name, value, step)
