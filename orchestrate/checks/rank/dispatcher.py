"""Passes the hooks' events to the checks, counts the steps, and keeps a check's error from the program."""

import functools
import os
import signal
import sys
import time
import traceback
from typing import Any

import torch

from orchestrate.checks.rank import steps, tensors, torch_internals
from orchestrate.checks.rank.check import Training
from orchestrate.checks.rank.models import Models

# Some programs have an optimizer for each parameter. Only so many are sampled in a step.
_MOST_OPTIMIZERS = 8


class Dispatcher:
    def __init__(self, training: Training) -> None:
        self._training = training
        self.listeners = training.listeners
        # A child that the program has forked is no rank. Python keeps such a handler past its last collection, so that
        # must lead to nothing but a list. To ask for the pid in each event would be a fifth of the checks' cost.
        self._forks: list[None] = []
        os.register_at_fork(after_in_child=functools.partial(self._forks.append, None))
        self._counter = steps.Counter()
        self._schedule = steps.Schedule()
        self._is_sampled = False
        self._stepping: set[int] = set()  # The ids of the optimizers whose step has begun and not ended.

    def tell(self, event: str, *arguments: Any) -> None:
        if self._forks:
            return
        for check in self.listeners[event]:
            try:
                getattr(check, event)(*arguments)
            except Exception as error:  # The program's objects may be anything, and so may raise anything.
                survive(error, check.name)
                check.stop()

    def note_module(self, module: Any) -> None:
        self._training.registry.modules[id(module)] = module

    def note_optimizer(self, optimizer: Any) -> None:
        self._training.registry.optimizers[id(optimizer)] = optimizer
        self._training.has_optimizer = True

    def before_step(self, optimizer: Any) -> None:
        """A subclass that calls `super().step()` fires each hook twice. A step within a backward pass is a part."""
        if id(optimizer) in self._stepping or torch_internals.is_in_backward():
            return
        self._stepping.add(id(optimizer))
        if self.listeners["before_step"]:
            self.tell("before_step", optimizer)

    def after_step(self, optimizer: Any) -> None:
        if id(optimizer) not in self._stepping:
            return
        self._stepping.discard(id(optimizer))
        counter = self._counter
        if counter.note(optimizer):
            self._training.steps = counter.count
            self._training.optimizer = counter.first
            self._is_sampled = counter.count >= self._schedule.next_step and self._schedule.take(counter.count)
        if self.listeners["after_step"]:
            self.tell("after_step", optimizer)
        if self._is_sampled and counter.optimizers <= _MOST_OPTIMIZERS and tensors.may_be_read():
            began = time.perf_counter()
            self.note_optimizer(optimizer)  # One that was copied or unpickled has not been seen yet.
            self.tell("sample", optimizer, Models(self._training.registry))
            self._schedule.add_cost(time.perf_counter() - began)

    def before_backward(self, loss: Any, gradient: Any) -> bool:
        """Return whether a check waits for the end of this pass. One that checkpointing starts within it is a part."""
        if torch_internals.is_in_backward():
            return False
        self._training.backward_passes += 1
        is_number = gradient is None and type(loss) is torch.Tensor and loss.numel() == 1
        is_readable = is_number and (loss.is_cpu or loss.is_cuda) and tensors.may_be_read()
        self.tell("before_backward", loss if is_readable else None)
        return bool(self.listeners["after_backward"])

    def at_the_end(self) -> None:
        self.tell("at_the_end", Models(self._training.registry))


def survive(error: Exception, check: str) -> None:
    """Warn of an error of ours. One that a signal handler has raised while we ran is the program's, and is raised."""
    handlers = {getattr(signal.getsignal(signum), "__code__", None) for signum in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
    print(f"warning: this job runs without the check {check} ({type(error).__name__}: {error})", file=sys.stderr)
