"""Watches a program's opening, in a scout or in a rank, and hands it the imports that have been made in advance."""

import builtins
import gc
import os
import shutil
import sys
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from types import FrameType
from typing import Any, NoReturn

from orchestrate.job.warm import rules
from orchestrate.job.warm.rules import Code
from orchestrate.job.warm.steps import Given, Statement, Step
from orchestrate.util import audit, stacks

_WATCHED = (Code.USERS, Code.INSTALLED)


class Watch(ABC):
    """Each hook runs before the thing that it is told of, so the opening ends with no effect outside the process.

    An installed package does more as it is imported than `rules` allows. It may, short of such an effect, but after
    that only torch and numpy are handed over: it may have patched any other library, or hooked its import.
    """

    def __init__(self, steps: Sequence[Step], given: Given, excluded: Mapping[Statement, str]) -> None:
        """The `excluded` statements cannot be made in advance."""
        self._pending = deque(steps)
        self._given = given
        self._excluded = excluded
        self._thread = threading.get_ident()
        self._original_import = builtins.__import__
        self._statements: list[Statement] = []  # The imports of libraries that are under way, the innermost last.
        self._temporary_folders: list[str] = []
        self._only_base_may_follow = False
        self._finders: list[object] = []
        self._is_on = False

    @abstractmethod
    def on_end(self, reason: str) -> NoReturn:
        """The opening is over, or has not done what it did for the scout."""

    @abstractmethod
    def on_new_import(self, statement: Statement) -> None:
        """The opening is about to load a library for which there is no step."""

    def on_dependency(self, package: str) -> None:
        """The opening is about to load one of `rules.DEPENDENCIES`."""
        return

    def on_replay(self, step: Step) -> None:
        """The step's modules are in place."""
        return

    def start(self) -> None:
        for step in self._pending:
            step.hide()
        gc.disable()  # A finalizer would look like a call of the program's.
        builtins.__import__ = self._import
        self._finders = list(sys.meta_path)
        self._is_on = True
        self._add_hooks()

    def stop(self) -> None:
        """The program may end before it has asked for every step. The libraries' exit handlers need their modules."""
        if not self._is_on:
            return
        self._is_on = False
        self._remove_hooks()
        for frame in stacks.walk(sys._getframe()):
            frame.f_trace = None
        if builtins.__import__ == self._import:  # A package may have put its own around ours.
            builtins.__import__ = self._original_import
        gc.enable()
        for step in self._pending:
            step.show()

    def abandon(self) -> None:
        """Stop, in a process that will not continue, nor run its exit handlers."""
        self._pending.clear()
        self.stop()
        for folder in self._temporary_folders:
            shutil.rmtree(folder, ignore_errors=True)

    def _add_hooks(self) -> None:
        audit.listen(rules.EVENTS, self._on_event)
        sys.settrace(self._on_call)
        sys.setprofile(self._on_c_call)

    def _remove_hooks(self) -> None:
        sys.setprofile(None)
        sys.settrace(None)
        audit.stop_listening()

    def _import(self, name: str, globals: Any = None, locals: Any = None, fromlist: Any = (), level: int = 0) -> Any:
        package = name.partition(".")[0]
        if level or package not in rules.LIBRARIES or not self._is_on or threading.get_ident() != self._thread:
            return self._original_import(name, globals, locals, fromlist, level)
        caller = sys._getframe(1)
        place = caller.f_code.co_filename, caller.f_lineno, rules.module_of(caller)
        # The package comes by itself, so that it can be made in advance even where its part cannot.
        for statement in (Statement(package, (), *place), Statement(name, tuple(fromlist or ()), *place)):
            if self._is_on and self._pending and self._pending[0].statement == statement:
                self._replay_next()
            self._statements.append(statement)
            try:
                module = self._original_import(statement.name, globals, locals, statement.fromlist)
            finally:
                self._statements.pop()
        return module

    # `warnings` passes over frames with such a file name, and so blames the importer as it would without us.
    _import.__code__ = _import.__code__.replace(co_filename=f"{__file__}.importlib._bootstrap")

    def _replay_next(self) -> None:
        self._remove_hooks()
        step = self._pending.popleft()
        if self._only_base_may_follow and step.statement.package not in rules.BASE:
            self._end(f"imports {step.statement.name} after something that may have changed it")
        self._require_plain_import(step.modules)
        if difference := step.difference(self._given):
            self._end(f"imports {step.statement.name} under {difference} than it was preloaded with")
        audit.listen(["tempfile.mkdtemp"], lambda _, arguments, __: self._temporary_folders.append(arguments[0]))
        file = step.replay()
        audit.stop_listening()
        if file:
            self._end(f"imports {step.statement.name} with {file} on its path")
        self.on_replay(step)
        step.modules.clear()  # A module that we held would be finalized later than under plain Python.
        step.attributes.clear()
        if self._is_on:
            self._add_hooks()

    def _on_call(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        code = frame.f_code
        owner = rules.owner(frame)
        if owner in _WATCHED and rules.may_store(code) and self._is_checked(owner):
            return self._on_line
        if owner is Code.LIBRARY and code.co_name == "<module>":
            self._on_library_module(rules.module_of(frame))
            return None
        if owner is Code.TRUSTED and code.co_name == "<module>" and rules.module_of(frame) in rules.DEPENDENCIES:
            self.on_dependency(rules.module_of(frame))
        is_call_out = owner not in _WATCHED and frame.f_back and self._is_checked(rules.owner(frame.f_back))
        if is_call_out and rules.may_call_before_torch(frame) and "torch" not in sys.modules:
            self._only_base_may_follow = True
        elif is_call_out and not rules.may_call(frame):
            self._object(f"calls {rules.module_of(frame)}.{code.co_name}")
        return None

    def _is_checked(self, owner: Code) -> bool:
        if owner is Code.INSTALLED and self._only_base_may_follow:
            return not _is_importing_a_package()
        return owner in _WATCHED

    def _on_line(self, frame: FrameType, event: str, argument: object) -> Callable[..., Any] | None:
        if event == "line" and self._is_on and (target := rules.patched_by(frame)):
            self._object(f"changes {target}")
        return self._on_line if self._is_on else None

    def _on_c_call(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and self._is_checked(rules.owner(frame)) and not rules.may_call_c(function):
            self._object(f"calls {function.__name__}")

    def _on_event(self, event: str, arguments: tuple[Any, ...], frame: FrameType) -> None:
        if threading.get_ident() != self._thread:
            return
        if rules.makes_temporary_folder(frame) and _is_importing_a_package():
            self._object("makes a temporary folder")
            self._temporary_folders.append(arguments[0])
        elif effect := rules.effect(event, arguments, frame):
            self._end(effect)

    def _on_library_module(self, name: str) -> None:
        statement = self._statements[-1] if self._statements else None
        is_base = name.partition(".")[0] in rules.BASE
        if statement and statement not in self._excluded and (is_base or not self._only_base_may_follow):
            self._require_plain_import([name])
            self.on_new_import(statement)
        elif statement and statement in self._excluded and (is_base or "torch" in sys.modules):
            self._end(f"imports {name}, which {self._excluded[statement]}")
        elif is_base or "torch" in sys.modules:
            self._end(f"imports {name} in a way that cannot be preloaded")
        else:
            self._only_base_may_follow = True

    def _require_plain_import(self, modules: Iterable[str]) -> None:
        """A tracker that asks to be imported before torch has a finder that patches what is loaded."""
        for finder in [each for each in sys.meta_path if each not in self._finders]:
            for name in modules:
                if hasattr(finder, "find_spec") and "." not in name and finder.find_spec(name, None):
                    self._end(f"imports {name} through a hook of {type(finder).__module__}")
        if not rules.has_plain_streams():
            self._end("has replaced sys.stdout or sys.stderr")

    def _object(self, action: str) -> None:
        """The program is about to do what `rules` does not allow."""
        if "torch" in sys.modules or not _is_importing_a_package():
            self._end(action)
        self._only_base_may_follow = True

    def _end(self, action: str) -> NoReturn:
        frames = [each for each in stacks.walk(sys._getframe()) if rules.owner(each) in _WATCHED]
        users = [each for each in frames if rules.owner(each) is Code.USERS] or frames
        place = f"{os.path.basename(users[-1].f_code.co_filename)}:{users[-1].f_lineno}" if users else "the program"
        self.abandon()
        self.on_end(f"{place} {action}")


def _is_importing_a_package() -> bool:
    """Return whether the innermost module that is being imported is an installed one."""
    frame: FrameType | None = sys._getframe()
    while frame and not (frame.f_code.co_name == "<module>" and rules.owner(frame) is not Code.TRUSTED):
        frame = frame.f_back
    return frame is not None and rules.owner(frame) is not Code.USERS
