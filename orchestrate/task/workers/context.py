"""The multiprocessing context that a DataLoader is given, for one start of its workers."""

import functools
import multiprocessing
import multiprocessing.context
import multiprocessing.popen_fork
import multiprocessing.process
import sys
from typing import Any

from orchestrate.task.workers import channels, client, startup
from orchestrate.task.workers.parcel import Parcel, Unsendable

_warned: set[str] = set()


def for_loader(start_method: str) -> multiprocessing.context.BaseContext:
    if start_method == "spawn":
        return multiprocessing.get_context("spawn")
    return _Context(fork=start_method == "fork")


class _Context(multiprocessing.context.BaseContext):
    def __init__(self, fork: bool) -> None:
        self._fork = fork
        self._shared: Parcel | None = None

    def Queue(self, maxsize: int = 0) -> Any:
        return channels.Queue()

    def Event(self) -> Any:
        return channels.Event()

    def Process(self, target: Any, args: tuple[Any, ...]) -> "_Worker":
        return _Worker(functools.partial(self._launch, target, args), target, args)

    def _launch(self, target: Any, args: tuple[Any, ...], worker: "_Worker") -> Any:
        if not self._fork:
            # The dataset is the same for every worker, and is packed once.
            own = {i: arg for i, arg in enumerate(args) if isinstance(arg, channels.Queue | channels.Event | int)}
            first = self._shared is None
            try:
                if self._shared is None:
                    self._shared = startup.pack(target, [None if i in own else arg for i, arg in enumerate(args)])
                return client.start_worker(startup.load, self._shared, Parcel.of(own), confirm=first)
            except Unsendable as reason:
                self._fork = True
                _warn_once(str(reason))
        return multiprocessing.popen_fork.Popen(worker)


class _Worker(multiprocessing.process.BaseProcess):
    _start_method = None

    def __init__(self, launch: Any, target: Any, args: tuple[Any, ...]) -> None:
        super().__init__(target=startup.work, args=(target, args))
        self._launch = launch

    def _Popen(self, _: object) -> Any:
        launch, self._launch = self._launch, None
        return launch(self)

    def start(self) -> None:
        super().start()
        self._popen.terminate = self._popen.kill  # type: ignore[attr-defined]  # workers outlast SIGTERM


def _warn_once(reason: str) -> None:
    if reason not in _warned:
        _warned.add(reason)
        print(
            f"warning: this loader's workers start by fork, because {reason}. A forked worker can deadlock on "
            "a lock that another thread holds. To be safe, create such objects in the worker, on first use.",
            file=sys.stderr,
        )
