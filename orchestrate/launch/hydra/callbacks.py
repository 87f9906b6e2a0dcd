"""Hydra's callbacks, whose events fire in several processes. tests/job/patches/test_internals.py checks the names.

Under plain Hydra one object gets every event, so `on_multirun_end` finds what `on_job_end` has kept in `self`. Here
each job has a copy. So the jobs pass the attributes on through a file, and fire their events one at a time.
"""

import contextlib
import pickle
import warnings
from collections.abc import Iterator
from typing import Any

from hydra._internal.callbacks import Callbacks
from hydra.core.utils import setup_globals
from hydra.experimental.callback import Callback

from orchestrate.launch.hydra import config_classes
from orchestrate.runs import files, locks
from orchestrate.runs.folder import LaunchFolder
from orchestrate.util import caveats
from orchestrate.util.clock import Backoff
from orchestrate.util.patching import patched

Attribute = tuple[int, str]  # A callback's place in the list, and the name of one of its attributes.


def mark_as_single_run(context: Any) -> None:
    """Note in what the ranks are sent that Hydra by itself would have made a run of this launch, and no multirun."""
    context.callbacks.of_single_run = True


def of_single_run(context: Any) -> Any:
    """Return the callbacks on which to call `on_run_start` and `on_run_end`. A multirun has none."""
    return context.callbacks if getattr(context.callbacks, "of_single_run", False) else Callbacks()


def _handles(callback: Any, event: str) -> bool:
    return getattr(type(callback), event, None) not in (None, getattr(Callback, event))


def wants_sweep_end(context: Any) -> bool:
    return any(_handles(each, "on_multirun_end") for each in context.callbacks.callbacks)


def skip_sweep_end(context: Any) -> None:
    """Keep this process's Hydra from firing `on_multirun_end`."""
    context.callbacks.on_multirun_end = lambda **_: None


def fire_sweep_end(context: Any, config: Any) -> None:
    """Hydra turns a callback's exception into a warning, which nobody would see in a driver."""
    setup_globals()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Callback .* raised")
        context.callbacks.on_multirun_end(config=config, config_name=config.hydra.job.config_name)


def load_shared_state(context: Any, launch: LaunchFolder) -> None:
    """Give this process's callbacks what the launch's jobs have kept in theirs."""
    for (index, name), pickled in _read(launch).items():
        vars(context.callbacks.callbacks[index])[name] = pickle.loads(pickled)


def _read(launch: LaunchFolder) -> dict[Attribute, bytes]:
    return pickle.loads(files.read_bytes(launch.callback_state)) if files.is_listed(launch.callback_state) else {}


def for_first_rank(context: Any, launch: LaunchFolder, same_program: bool) -> Any:
    """Return the callbacks for `run_job`. Only those that sum jobs up need to share their state."""
    sharing = {
        index: each
        for index, each in enumerate(context.callbacks.callbacks)
        if _handles(each, "on_multirun_end") and (_handles(each, "on_job_start") or _handles(each, "on_job_end"))
    }
    return _Sharing(context.callbacks, sharing, launch.first(), same_program) if sharing else context.callbacks


class _Sharing(Callbacks):
    def __init__(self, plain: Any, sharing: dict[int, Any], launch: LaunchFolder, same_program: bool) -> None:
        super().__init__()
        self.callbacks = plain.callbacks
        self._sharing = sharing
        self._launch = launch
        self._same_program = same_program
        # What `on_job_start` has assigned, such as a start time, is this job's own until it ends.
        self._own: dict[Attribute, bytes] = {}

    def on_job_start(self, *arguments: Any, **keywords: Any) -> None:
        with self._latest_state():
            objects = self._values()
            before = self._pickles()
            with self._noting_assignments() as assigned:
                super().on_job_start(*arguments, **keywords)
            values = self._values()
            for key, pickled in self._pickles().items():
                has_grown = key in before and objects[key] is values[key] and before[key] != pickled  # As by `+=`.
                if key in assigned and not has_grown:
                    self._own[key] = pickled

    @contextlib.contextmanager
    def _noting_assignments(self) -> Iterator[set[Attribute]]:
        """A comparison would miss `self.seed = config.seed` where that is what the attribute has held."""
        assigned: set[Attribute] = set()

        def noting(original: Any) -> Any:
            def assign(callback: Any, name: str, value: Any) -> None:
                assigned.update((index, name) for index, each in self._sharing.items() if each is callback)
                original(callback, name, value)

            return assign

        with contextlib.ExitStack() as stack:
            for kind in {type(each) for each in self._sharing.values()}:
                stack.enter_context(patched(kind, "__setattr__", noting(kind.__setattr__)))
            yield assigned

    def on_job_end(self, *arguments: Any, **keywords: Any) -> None:
        with self._latest_state():
            super().on_job_end(*arguments, **keywords)

    @contextlib.contextmanager
    def _latest_state(self) -> Iterator[None]:
        backoff = Backoff(longest_s=1, shortest_s=0.01)
        while (lock := locks.take(self._launch.run, locks.Role.CALLBACKS)) is None:
            backoff.sleep()
        with lock:
            shared = _read(self._launch)
            changed_by_others = {key for key, pickled in self._own.items() if shared.get(key, pickled) != pickled}
            for index, name in shared.keys() - self._own.keys():
                vars(self._sharing[index])[name] = pickle.loads(shared[index, name])
            before = self._pickles()
            yield
            after = self._pickles()
            changed = {key: pickled for key, pickled in after.items() if before.get(key) != pickled}
            for key in changed.keys() & changed_by_others:
                self._warn(key, "is set at a job's start and changed at its end, and jobs have overlapped")
            for key in (before.keys() & self._values().keys()) - after.keys():
                self._warn(key, "cannot be pickled")
            lock.write(self._launch.callback_state, pickle.dumps(shared | changed))

    def _values(self) -> dict[Attribute, Any]:
        return {(index, name): value for index, each in self._sharing.items() for name, value in vars(each).items()}

    def _pickles(self) -> dict[Attribute, bytes]:
        found = {}
        for key, value in self._values().items():
            with contextlib.suppress(Exception):  # An open file, say, stays this process's own.
                found[key] = config_classes.dumps(value, self._same_program)
        return found

    def _warn(self, key: Attribute, problem: str) -> None:
        name = f"{type(self._sharing[key[0]]).__name__}.{key[1]}"
        caveats.add(
            f"the callback's {name} {problem}, so on_multirun_end may see it wrong. Append plain data to a list"
        )
