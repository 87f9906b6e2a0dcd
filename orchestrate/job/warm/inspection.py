"""Runs in the queue or keeper: makes one import in advance, and finds out whether ranks can share it."""

import contextlib
import logging
import os
import random
import shutil
import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any, NoReturn

import psutil

from orchestrate.job.patches import import_hooks, python_hooks, torch_hooks
from orchestrate.job.patches.import_hooks import Taken
from orchestrate.job.warm import rules
from orchestrate.job.warm.scout import Request
from orchestrate.job.warm.steps import State, Step
from orchestrate.util import audit, environment, file_descriptors, patching, processes, procfs, stacks

_MOST_DRAWS = 10_000
_GOES_WITHOUT_IN_A_FORK = "jemalloc_bg_thd"  # pyarrow's allocator starts this thread, and handles a fork.


def make_import(request: Request, give_up: Callable[[str], NoReturn]) -> Step:
    """`give_up` is called before the import has any effect outside the process, which is spoilt by then."""
    request.state.restore()
    step = Step(request.statement, before=request.state, after=request.state)
    known = set(sys.modules)
    _Inspection(step, give_up).run()
    step.after = State.now()
    own = rules.LIBRARIES - (request.loaded - {request.statement.package})
    new = {name: module for name, module in sys.modules.items() if name not in known}
    step.modules = {name: module for name, module in new.items() if name.partition(".")[0] in own}
    for name, module in step.modules.items():
        package, _, attribute = name.rpartition(".")
        if package in known and vars(sys.modules[package]).get(attribute) is module:
            step.attributes.append((vars(sys.modules[package]), attribute, module))
    return step


class _Inspection:
    """What torch and numpy do as they are imported is known to suit a fork. All else is checked."""

    def __init__(self, step: Step, give_up: Callable[[str], NoReturn]) -> None:
        self._step = step
        self._give_up = give_up
        self._hooks = contextlib.ExitStack()
        self._temporary_folders: list[str] = []
        self._scanners: set[str] = set()  # The modules that have gone through all variables for their own.
        self._before = _Process()

    def run(self) -> None:
        pythons_state = random.getstate()
        with self._hooks:
            self._install_hooks()
            try:
                self._step.statement.execute()
            except Exception as error:  # Each rank will meet it.
                self._refuse(f"raises {type(error).__name__}")
        if problem := self._before.change():
            self._refuse(problem)
        draws = _draws_since(pythons_state)
        if draws is None:
            self._refuse("seeds Python's generator")
        self._step.draws = draws

    def _refuse(self, problem: str) -> NoReturn:
        self._hooks.close()
        self._give_up(problem)

    def _install_hooks(self) -> None:
        hooks = self._hooks
        hooks.callback(self._remove_temporary_folders)
        hooks.enter_context(file_descriptors.captured_output(self._step.output))
        variables = type(os.environ)
        self._spy(variables, "__getitem__", lambda _, name: self._on_variable(name))
        self._spy(variables, "__iter__", lambda _: self._on_all_variables())
        self._spy(os, "getpid", lambda: self._on_taking(Taken.PID))
        self._spy(logging.Logger, "isEnabledFor", self._on_message)
        self._spy(random.Random, "seed", self._on_seed)
        for owner, name in python_hooks.SOURCES_OF_ENTROPY:
            self._spy(owner, name, lambda _: self._on_taking(Taken.ENTROPY))
        hooks.callback(patching.cancel_after_import)
        for name in ("numpy.random", "torch"):
            if name not in sys.modules:
                patching.after_import(name, self._note_base)
        patching.after_import("torch", self._watch_gpus)
        audit.listen({*rules.EVENTS, "exec"}, self._on_event)
        hooks.callback(audit.stop_listening)

    def _remove_temporary_folders(self) -> None:
        for folder in self._temporary_folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _spy(self, owner: Any, name: str, listener: Callable[..., None]) -> None:
        original = getattr(owner, name)
        is_on = True

        def spy(*args: Any, **kwargs: Any) -> Any:
            if is_on:  # A module may have bound the function, and kept it.
                listener(*args, **kwargs)
            return original(*args, **kwargs)

        def turn_off() -> None:
            nonlocal is_on
            is_on = False

        self._hooks.callback(turn_off)
        self._hooks.enter_context(patching.patched(owner, name, spy))

    def _note_base(self) -> None:
        self._before = _Process()

    def _watch_gpus(self) -> None:
        for owner, name in torch_hooks.calls_of_the_driver():
            self._spy(owner, name, lambda *_: self._refuse("asks for a GPU"))

    def _on_variable(self, name: str | bytes) -> None:
        text = os.fsdecode(name)
        module = _library_module()
        if module in self._scanners:  # It may take every value, and then choose.
            return
        if environment.differs_between_ranks(text):
            self._on_taking(Taken.RANK, f" ({text})")
        else:
            self._step.read.add(text)

    def _on_all_variables(self) -> None:
        self._on_taking(Taken.ENVIRONMENT)
        module = _library_module()
        self._step.read_prefixes.add(module.partition(".")[0].upper() + "_")
        if import_hooks.is_safe(module, Taken.ENVIRONMENT):
            self._scanners.add(module)

    def _on_message(self, logger: logging.Logger, level: int) -> None:
        """Only a logger that takes its level from the root is affected by what an opening may do to logging."""
        if logger.getEffectiveLevel() == logging.root.level:
            self._step.logged[logger.name, level] = level >= logging.root.level

    def _on_seed(self, generator: random.Random, a: object = None, version: int = 2) -> None:
        """`datasets` names its cache files by such a generator, so two jobs with one state would share them."""
        self._step.unseeded = [each for each in self._step.unseeded if each is not generator]
        if a is None:
            self._step.unseeded.append(generator)

    def _on_taking(self, taken: Taken, detail: str = "") -> None:
        if taken is Taken.PID and rules.owner(sys._getframe(3)) is rules.Code.TRUSTED:
            return  # Python's own modules use it to notice a fork.
        module = _library_module()
        if not (_is_importing_base() or import_hooks.is_safe(module, taken)):
            self._refuse(f"{taken.value}{detail} in {module}")

    def _on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if event == "exec":
            file = getattr(arguments[0], "co_filename", "<none>")
            if rules.module_of(frame).endswith("_bootstrap") and stacks.is_users(file):
                self._refuse(f"imports {file}")
            return
        effect = rules.effect(event, arguments, frame)
        if effect is None or _is_importing_base():
            return
        if rules.makes_temporary_folder(frame):
            self._on_taking(Taken.FOLDER)
            self._temporary_folders.append(arguments[0])
        else:
            self._refuse(f"{effect} in {_library_module()}")


def _draws_since(state: Any) -> int | None:
    now = random.getstate()
    replica = random.Random(0)
    replica.setstate(state)
    for draws in range(_MOST_DRAWS):
        if replica.getstate() == now:
            return draws
        replica.getrandbits(32)
    return None


def _library_module() -> str:
    frames = (each for each in reversed(stacks.walk(sys._getframe())) if stacks.is_installed(each.f_code.co_filename))
    return next(map(rules.module_of, frames), "")


def _is_importing_base() -> bool:
    frames = (each for each in stacks.walk(sys._getframe()) if each.f_code.co_name == "<module>")
    return any(rules.module_of(each) in (*rules.BASE, "numpy.random", torch_hooks.COMPILER) for each in frames)


class _Process:
    """What a fork would lack, share or have replaced."""

    def __init__(self) -> None:
        self._descriptors = file_descriptors.of_the_program()
        self._threads = procfs.native_threads()
        self._handlers = _signal_handlers()
        self._generators = torch_hooks.states_of_generators()

    def change(self) -> str | None:
        if file_descriptors.of_the_program() - self._descriptors:
            return "keeps a file or a device open"
        if _signal_handlers() != self._handlers:
            return "handles a signal"
        if self._generators.items() - torch_hooks.states_of_generators().items():
            return "uses torch's or numpy's generator"
        if threading.active_count() > 1:
            return "starts a thread"
        if self._has_new_threads():
            processes.wait_for(processes.fork(lambda: 0))  # OpenBLAS ends its threads at a fork.
        return "starts a thread" if self._has_new_threads() else None

    def _has_new_threads(self) -> bool:
        for thread in procfs.native_threads() - self._threads:
            with contextlib.suppress(psutil.Error):  # The thread has ended.
                if psutil.Process(thread).name() != _GOES_WITHOUT_IN_A_FORK:
                    return True
        return False


def _signal_handlers() -> list[Any]:
    return [signal.getsignal(signum) for signum in sorted(signal.valid_signals())]
