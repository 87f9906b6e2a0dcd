"""Runs in the rank: notices a preemption, a time limit or a cancel during a training run, and ends the program."""

import contextlib
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any, NoReturn

from orchestrate.integrations.common import Team
from orchestrate.job.rank import stop_signal
from orchestrate.training import metrics, stopping
from orchestrate.util import caveats


@contextlib.contextmanager
def calling_loggers() -> Iterator[None]:
    """Slurm's signal may end a logger's helper process too, which must not keep the training from its save."""
    try:
        with metrics.already_recorded():
            yield
    except Exception as error:  # Each logger has errors of its own.
        if not stop_signal.explains_an_error():
            raise
        caveats.warn(f"a logger failed at the interruption, and may lack the last steps ({type(error).__name__})")


def exit_program(saved_step: int | None) -> NoReturn:
    """If `fit` or `train` returned, the program would evaluate and publish a half-trained model."""
    if saved_step is None:
        print("stopping, with no new step to save", file=sys.stderr)
    else:
        print(f"saved at step {saved_step}, and stopping", file=sys.stderr)
    raise SystemExit(0)


class StopListener:
    """Listens for a request to stop during one training run, unless the program does so itself."""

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
        if self._agreement is None or stopping.is_in_use():
            return False
        return self._agreement.next_step()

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
