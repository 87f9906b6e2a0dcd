"""Runs in the rank: the multiprocessing context that a DataLoader is given, which starts and replaces its workers."""

import enum
import functools
import multiprocessing
import multiprocessing.context
import multiprocessing.popen_fork
import multiprocessing.process
import sys
import time
import weakref
from collections.abc import Callable
from typing import Any

from torch.utils.data import IterableDataset

from orchestrate.job import rank_state
from orchestrate.job.patches import python_hooks, torch_hooks
from orchestrate.util import caveats, processes
from orchestrate.util.words import how_ended
from orchestrate.workers import channels, client, deadlocks, evidence, server, startup, worker_process
from orchestrate.workers.payload import Payload, Unsendable
from orchestrate.workers.queues import Answers, Tasks

# Another fork cures a lock that was held by chance. The next remedy is tried after this long.
_FORK_AGAIN_FOR_S = 1.5
# The job fails when one worker has deadlocked this often.
_MOST_REPLACEMENTS = 20

_EXPLANATION = (
    "A forked worker inherits the locks and thread pools of the rank, but not its threads, nor CUDA. It is replaced by "
    "another fork and, if that does not help, by one in which Python's locks are released."
)
_ON_A_COPY = (
    "no forked loader worker could do its work, so new interpreters did, with a copy of the dataset. They lack any "
    "setting that the program has made within compiled code, such as cv2.setRNGSeed. Make those in worker_init_fn"
)


class _Remedy(enum.IntEnum):
    """How a worker in trouble is replaced. Each is further from a plain fork than the one before."""

    FORK = 0
    FORK_WITH_NEW_LOCKS = 1
    SERVER = 2


_remedies: weakref.WeakKeyDictionary[Any, _Remedy] = weakref.WeakKeyDictionary()  # Each loader's, for later epochs.


def for_loader(loader: Any, start_method: str) -> multiprocessing.context.BaseContext:
    if start_method == "spawn":
        return multiprocessing.get_context("spawn")
    return _Context(loader, start_method)


class _Context(multiprocessing.context.BaseContext):
    """Serves one start of a loader's workers. torch asks for the queue of answers first, then for each worker's."""

    def __init__(self, loader: Any, start_method: str) -> None:
        self.is_watched = start_method != "fork"
        self.answers: Answers | None = None
        self.server_has_refused = False
        self._loader = weakref.ref(loader)
        self.remedy = _remedies.get(loader, _Remedy.FORK)
        self._uses_server = start_method == "forkserver" or self._is_rescued
        self._shared: Payload | None = None
        self._offsets = evidence.read_offsets() if self.is_watched else {}

    def Queue(self, maxsize: int = 0) -> Any:
        if self.answers:
            return Tasks()
        self.answers = Answers()
        return self.answers

    def Event(self) -> Any:
        return channels.Event()

    def Process(self, target: Any, args: tuple[Any, ...]) -> "Worker":
        return Worker(self, target, args)

    @property
    def _is_rescued(self) -> bool:
        return self.remedy is _Remedy.SERVER

    def turn_to(self, remedy: _Remedy) -> None:
        """Start this loader's workers in that way from now on, unless a later remedy has been needed already."""
        if remedy <= self.remedy or self.server_has_refused:
            return
        self.remedy = remedy
        if self._is_rescued:
            self._uses_server = True
        else:
            self._remember()

    def _remember(self) -> None:
        loader = self._loader()
        if loader is not None:
            _remedies[loader] = self.remedy

    def lost_input(self) -> str | None:
        """Return why a new worker would not read what a dead one has read, if there is a reason."""
        if file := evidence.moved_file(self._offsets):
            return f"it shares its position in {file} with the rank, and that has moved"
        dataset = getattr(self._loader(), "dataset", None)
        if isinstance(dataset, IterableDataset) and evidence.holds_a_stream(dataset):
            return "the dataset holds a pipe or a socket, which cannot be read again"
        return None

    def start_from_server(
        self, loop: Any, arguments: list[Any], assign: Callable[[], worker_process.Assignment]
    ) -> Any:
        """Return the worker's handle, or None if it has to be forked."""
        if not self._uses_server:
            return None
        # The dataset is the same for every worker, and is pickled once.
        own = {index: value for index, value in enumerate(arguments) if isinstance(value, channels.Event | int)}
        is_first = self._shared is None
        try:
            if self._is_rescued:
                client.start_unless_running()
            if self._shared is None:
                common = [None if index in own else value for index, value in enumerate(arguments)]
                self._shared = startup.dump(loop, common, renews_locks=self._is_rescued)
            handle = client.start_worker(startup.load, self._shared, lambda: (own, assign()), confirm=is_first)
        except Unsendable as reason:
            self._fall_back_to_fork(str(reason))
            return None
        if self._is_rescued:
            caveats.add(_ON_A_COPY)
            _warn(_ON_A_COPY)
            self._remember()
        return handle

    def _fall_back_to_fork(self, reason: str) -> None:
        self._uses_server = False
        self._shared = None
        if self._is_rescued:
            self.server_has_refused = True
            self.remedy = _Remedy.FORK_WITH_NEW_LOCKS
            _warn(f"a loader worker cannot be replaced by a clean process, because {reason}. It is forked again.")
        else:
            _warn(
                f"this loader's workers start by fork, because {reason}. A forked worker can deadlock on a lock "
                "that another thread holds, and is then replaced."
            )


class Worker:
    """The DataLoader takes this for a worker's process. The real process behind it may be replaced."""

    def __init__(self, context: _Context, loop: Any, arguments: tuple[Any, ...]) -> None:
        self._context = context
        self._loop = loop
        self._tasks = next(argument for argument in arguments if isinstance(argument, Tasks))
        self._arguments = [
            worker_process.QueuePlace if isinstance(each, Tasks | Answers) else each for each in arguments
        ]
        self._process = _Process(self._launch)
        self._process_number = python_hooks.number_of(self._process)
        self._replacements = 0
        self._is_joined = False
        self._first_replaced = 0.0
        self.first_trouble = ""
        self._remedy = context.remedy  # The present process was started in this way.
        self._worker_ends: list[Any] = []

    def __getattr__(self, name: str) -> Any:
        return getattr(self._process, name)

    def is_alive(self) -> bool:
        if self._process.is_alive() or self._tasks.trouble is not None:
            return True
        self._clear_up()
        code = self._process.exitcode or 0
        if code < 0 and not self._is_joined:  # torch often cannot tell how it ended.
            _warn(f"loader worker {self._process.pid} {how_ended(code)}")
        return False

    def join(self, timeout: float | None = None) -> None:
        deadlocks.forget(self._process.pid or 0)
        self._is_joined = True
        self._process.join(timeout)
        self._clear_up()

    def _clear_up(self) -> None:
        """The rank reaps a forked worker, so the guard never learns that it was killed."""
        if self._process.pid and (self._process.exitcode or 0) < 0:
            processes.remove_leftovers(self._process.pid)

    def replace_if_in_trouble(self, number: int) -> None:
        """The thread that waits for a batch calls this, so that a new fork finds the program at rest."""
        trouble = self._tasks.trouble
        if trouble is None:
            return
        self._kill()
        if obstacle := self._obstacle(trouble):
            raise RuntimeError(
                f"loader worker {number} {self.first_trouble or trouble.description}\n"
                f"It cannot be replaced without changing the batches: {obstacle}. Open files and make locks in the "
                "worker, on first use, or set hydra.launcher.start_method=forkserver or spawn."
            )
        self.first_trouble = self.first_trouble or trouble.description
        if trouble.description not in _troubles_warned_of:
            _troubles_warned_of.add(trouble.description)
            _warn(f"loader worker {number} {trouble.description}\n  {_EXPLANATION}")
        self._first_replaced = self._first_replaced or time.monotonic()
        if trouble.needs_server:
            self._context.turn_to(_Remedy.SERVER)
        elif time.monotonic() > self._first_replaced + _FORK_AGAIN_FOR_S:
            self._context.turn_to(_Remedy.FORK_WITH_NEW_LOCKS if self._remedy is _Remedy.FORK else _Remedy.SERVER)
        self._remedy = self._context.remedy
        self._replacements += 1
        rank_state.note_progress()
        with python_hooks.without_counting_processes():
            self._process = _Process(self._launch)
        self._process.start()

    def _obstacle(self, trouble: channels.Trouble) -> str | None:
        """Return why no new process can be trusted to give the batches that are due."""
        if trouble.is_final:
            return f"the new worker {trouble.description}"
        if not self._tasks.can_be_repeated:
            return "it has done too much work for a new worker to repeat"
        if self._replacements >= _MOST_REPLACEMENTS:
            return f"{_MOST_REPLACEMENTS} new workers have done the same"
        return self._context.lost_input()

    def _launch(self, process: "_Process") -> Any:
        """Start the process, and return multiprocessing's handle on it."""
        try:
            handle = self._context.start_from_server(self._loop, self._arguments, self._assign)
            return handle or self._fork(process)
        finally:
            self._close_worker_ends()

    def _fork(self, process: "_Process") -> Any:
        is_watched = self._context.is_watched
        process.run = functools.partial(worker_process.work, self._loop, self._arguments, self._assign(is_watched))  # type: ignore[method-assign]
        with server.fork_lock:
            handle = multiprocessing.popen_fork.Popen(process)
        del process.run
        if is_watched:
            deadlocks.watch(handle.pid, self._on_deadlock)
        return handle

    def _assign(self, is_watched: bool = False) -> worker_process.Assignment:
        """Make the pipes for a new process, and return its assignment."""
        self._close_worker_ends()
        task_reader, task_writer = multiprocessing.Pipe(duplex=False)
        answer_reader, answer_writer = multiprocessing.Pipe(duplex=False)
        self._worker_ends = [task_reader, answer_writer]
        self._tasks.connect(task_writer, answer_reader)
        assert self._context.answers
        self._context.answers.add(answer_reader, self._tasks, is_replacement=self._replacements > 0)
        return worker_process.Assignment(
            task_reader,
            answer_writer,
            answers_to_drop=self._tasks.answers,
            checksum=self._tasks.checksum,
            may_be_replaced=is_watched or self._replacements > 0,
            process_number=self._process_number,
            stack_file=deadlocks.stack_file() if is_watched else None,
            may_ask_for_server=is_watched and not self._context.server_has_refused,
            renews_locks=is_watched and self._context.remedy is _Remedy.FORK_WITH_NEW_LOCKS,
        )

    def _close_worker_ends(self) -> None:
        while self._worker_ends:
            self._worker_ends.pop().close()

    def _on_deadlock(self) -> None:
        """The watch's thread calls this. It kills at once, as the rank may be fetching a tensor from the worker."""
        process = self._process
        if not self._tasks.has_ended and process.pid and process.is_alive():
            self._tasks.give_up_on_process(channels.Trouble(f"deadlocked at {deadlocks.line_of(process.pid)}"))
            process.kill_unnoticed()

    def _kill(self) -> None:
        deadlocks.forget(self._process.pid or 0)
        self._process.kill_unnoticed()
        self._clear_up()


class _Process(multiprocessing.process.BaseProcess):
    _start_method = None

    def __init__(self, launch: Callable[["_Process"], Any]) -> None:
        super().__init__(daemon=True)
        self._launch = launch

    def _Popen(self, _: object) -> Any:
        launch = self._launch
        del self._launch  # Otherwise a cycle would keep the dataset until the next collection.
        handle = launch(self)
        handle.terminate = handle.kill  # Workers outlast SIGTERM.
        return handle

    def kill_unnoticed(self) -> None:
        with torch_hooks.hiding_worker_deaths:
            self.kill()
            self.join()


_troubles_warned_of: set[str] = set()


@functools.cache
def _warn(text: str) -> None:
    """Print each warning once."""
    print(f"warning: {text}", file=sys.stderr)
