"""Passes the hooks' events to the checks, counts the steps, and keeps a check's error from the program."""

import os
import signal
import sys
import threading
import time
import traceback
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch

from orchestrate.checks.rank import steps, tensors, torch_internals
from orchestrate.checks.rank.check import Check, Progress, Step
from orchestrate.checks.rank.models import Models, Registry

# Some programs have an optimizer for each parameter. Only so many are sampled in a step.
_MOST_OPTIMIZERS = 8
_EVENTS = [name for name, member in vars(Check).items() if callable(member) and not name.startswith("_")]


class Dispatcher:
    def __init__(self, checks: Sequence[Check], progress: Progress) -> None:
        self._listeners = {
            event: [(check, getattr(check, event)) for check in checks if _overrides(check, event)] for event in _EVENTS
        }
        self._progress = progress
        self._registry = Registry()
        self._pid = os.getpid()
        self._lock = threading.RLock()
        self._counter = steps.Counter()
        self._schedule = steps.Schedule()
        self._is_sampled = False
        self._stepping: weakref.WeakSet[Any] = weakref.WeakSet()
        self._is_in_backward = False
        self._is_broken = False

    def note_module(self, module: Any) -> None:
        self._registry.modules[id(module)] = module

    def note_optimizer(self, optimizer: Any) -> None:
        self._registry.optimizers[id(optimizer)] = optimizer
        self._progress.has_optimizer = True

    def handle(self, event: Callable[..., None], *arguments: Any) -> None:
        """Call one of the methods below, unless this is a forked child, or the program is being traced."""
        if self._is_broken or os.getpid() != self._pid:
            return
        try:
            if not torch_internals.are_operations_recorded():
                with self._lock:
                    event(*arguments)
        except Exception as error:  # The program's objects may be anything, and so may raise anything.
            survive(error, "the training checks")
            self._is_broken = True

    def tell(self, event: str, *arguments: Any) -> None:
        for check, listener in self._listeners[event]:
            if check.is_done:
                continue
            try:
                listener(*arguments)
            except Exception as error:
                survive(error, f"the check {check.name}")
                check.is_done = True

    def before_step(self, optimizer: Any) -> None:
        """A subclass that calls `super().step()` fires each hook twice. A step within a backward pass is a part."""
        if not self._is_in_backward and optimizer not in self._stepping:
            self._stepping.add(optimizer)
            self.tell("before_step", optimizer)

    def after_step(self, optimizer: Any) -> None:
        if optimizer not in self._stepping:
            return
        self._stepping.discard(optimizer)
        is_first = self._counter.note(optimizer)
        if is_first:
            self._progress.steps = self._counter.count
            self._is_sampled = self._schedule.take(self._counter.count)
        is_sampled = self._is_sampled and self._counter.optimizers <= _MOST_OPTIMIZERS
        if is_sampled:
            self.note_optimizer(optimizer)  # One that was copied or unpickled has not been seen yet.
        began = time.perf_counter()
        self.tell("after_step", Step(self._counter.count, optimizer, is_first, is_sampled, Models(self._registry)))
        if is_sampled:
            self._schedule.add_cost(time.perf_counter() - began)

    def before_backward(self, tensor: Any, gradient: Any) -> None:
        self._progress.backward_passes += 1
        loss = tensors.readable_floats(tensor) if gradient is None else None
        self.tell("before_backward", loss if loss is not None and loss.numel() == 1 else None)

    def enter_backward(self) -> bool:
        """Return whether this is the program's own backward pass, and not one that checkpointing starts within it."""
        is_outermost = not self._is_in_backward
        self._is_in_backward = True
        return is_outermost

    def leave_backward(self) -> None:
        self._is_in_backward = False

    def before_ddp_forward(self, ddp: Any, inputs: Any) -> None:
        if torch.is_grad_enabled():
            self.tell("before_ddp_forward", ddp, inputs)

    def at_the_end(self) -> None:
        self.tell("at_the_end", Models(self._registry))


def _overrides(check: Check, event: str) -> bool:
    return getattr(type(check), event) is not getattr(Check, event)


def survive(error: Exception, feature: str) -> None:
    """Warn of an error of ours. One that a signal handler has raised while we ran is the program's, and is raised."""
    handlers = {getattr(signal.getsignal(signum), "__code__", None) for signum in signal.valid_signals()}
    if any(frame.f_code in handlers for frame, _ in traceback.walk_tb(error.__traceback__)):
        raise error
    print(f"warning: this job goes without {feature} ({type(error).__name__}: {error})", file=sys.stderr)
