"""What the frameworks' patches share. No module here imports a framework before the program has."""

import contextlib
import functools
import os
import signal
import sys
import threading
from collections.abc import Callable, Container, Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NoReturn, TypeVar

import torch.distributed as dist

from orchestrate.job.rank import stop_signal
from orchestrate.training import metrics, stopping
from orchestrate.util import caveats

T = TypeVar("T")


@dataclass(frozen=True)
class Team:
    """These ranks take part in one fit: all of the job's, or this one alone."""

    rank: int
    size: int

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def from_first(self, value: T) -> T:
        box = [value]
        if self.size > 1:
            dist.broadcast_object_list(box, src=0)
        return box[0]


@contextlib.contextmanager
def shadowed(instance: Any, name: str, wrapper: Callable[..., Any]) -> Iterator[None]:
    """Wrap one object's method for a while, above any override of a subclass. The wrapper gets the method first."""
    own = vars(instance).get(name)
    setattr(instance, name, functools.partial(wrapper, getattr(instance, name)))
    try:
        yield
    finally:
        delattr(instance, name)
        if own:
            setattr(instance, name, own)


def inherits(value: Any, class_names: Container[str], package: str | tuple[str, ...] = "") -> bool:
    """The classes are known by name, as they move between a library's versions and may be slow to import."""
    return any(base.__name__ in class_names and base.__module__.startswith(package) for base in type(value).__mro__)


def numbered(prefix: str, objects: Iterable[Any]) -> dict[str, Any]:
    """Name each object for its class, and number those that share one."""
    found: dict[str, Any] = {}
    for each in objects:
        name = f"{prefix} {type(each).__name__}"
        count = sum(known.partition("#")[0] == name for known in found)
        found[f"{name}#{count + 1}" if count else name] = each
    return found


def job_position() -> tuple[int, int]:
    """Return this rank's number and the number of the job's ranks."""
    return int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))


@functools.cache
def announce(framework: str) -> None:
    if job_position()[0] == 0:
        text = "saves when the job is stopped, and its metrics are recorded"
        print(f"{framework} {text} (hydra.launcher.frameworks=false turns that off)", file=sys.stderr)


def has_announced() -> bool:
    """Return whether a framework's metrics are being recorded."""
    return announce.cache_info().currsize > 0


@contextlib.contextmanager
def calling_loggers() -> Iterator[None]:
    """A stop's signal may end a logger's helper process too. That must not keep the fit from its save."""
    try:
        with metrics.already_recorded():
            yield
    except Exception as error:  # Each logger has errors of its own.
        if not stop_signal.explains_an_error():
            raise
        caveats.warn(f"a logger failed during the stop, and may lack the last steps ({type(error).__name__})")


def leave(saved_step: int | None) -> NoReturn:
    """If the fit returned, the program would go on to evaluate and publish a half-trained model."""
    if saved_step is None:
        print("stopping, with no new step to save", file=sys.stderr)
    else:
        print(f"saved at step {saved_step}, and stopping", file=sys.stderr)
    raise SystemExit(0)


class StopWatch:
    """It listens for a stop during one fit, unless the program sees to that itself."""

    def __init__(self, team: Team) -> None:
        self._team = team
        self._agreement = None
        self._has_been_asked = False
        self._earlier = _handlers()
        self._ours: dict[signal.Signals, Any] = {}
        is_own = any(callable(each) and not _is_ours(each) for each in self._earlier.values())
        is_own = is_own or stopping.is_in_use() or threading.current_thread() is not threading.main_thread()
        if not any(team.gather(is_own)):
            self._agreement = stopping.Agreement(team.rank, team.size)
            self._ours = _handlers()

    def take_signals_back(self) -> None:
        """Lightning's own handler starts a collective from inside the signal, and then leaves without saving."""
        if self._agreement:
            for signum, handler in self._ours.items():
                signal.signal(signum, handler)

    def should_stop(self) -> bool:
        if self._agreement and not self._has_been_asked:
            self._has_been_asked = True
            if any(self._team.gather(_handlers() != self._ours)):  # The program has set one as the training began.
                self.close()
                stop_signal.note_watching(stopping.is_in_use())
        return bool(self._agreement and not stopping.is_in_use() and self._agreement.next_step())

    def close(self) -> None:
        if self._agreement and not (stop_signal.was_notified() or stopping.is_in_use()):
            self._agreement.leave()
            stop_signal.note_watching(stop_signal.has_arrived())
            for signum, handler in _handlers().items():
                if handler is self._ours[signum]:
                    signal.signal(signum, self._earlier[signum])
        self._agreement = None


def _handlers() -> dict[signal.Signals, Any]:
    return {signum: signal.getsignal(signum) for signum in stopping.SIGNALS}


def _is_ours(handler: Any) -> bool:
    function = getattr(handler, "func", handler)
    return str(getattr(function, "__module__", "")).startswith("orchestrate.")
