"""What is known of an import that has been made in advance: its statement, the state that it met, and what it did."""

import linecache
import logging
import os
import random
import sys
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field
from types import ModuleType
from typing import Any

from orchestrate.job.patches import import_hooks, python_hooks
from orchestrate.job.warm import shadows
from orchestrate.util import environment

# The variables in which a rank may differ from the template, until its opening changes them: the two values of each.
Given = Mapping[str, tuple[str, str | None]]


@dataclass(frozen=True)
class Statement:
    """`from name import fromlist`, or `import name`. Two statements are the same wherever they stand."""

    name: str
    fromlist: tuple[str, ...] = ()
    file: str = field(default="", compare=False)
    line: int = field(default=1, compare=False)
    module: str = field(default="", compare=False)

    @property
    def package(self) -> str:
        return self.name.partition(".")[0]

    def __str__(self) -> str:
        return f"from {self.name} import {', '.join(self.fromlist)}" if self.fromlist else f"import {self.name}"

    def execute(self) -> None:
        """A warning that the import raises for its importer then names the program's line."""
        source = "\n" * (self.line - 1) + f"__import__({self.name!r}, fromlist={self.fromlist!r})"
        exec(compile(source, self.file, "exec"), {"__name__": self.module})
        linecache.cache.pop(self.file, None)  # torch has read the file, which may be edited before the next launch.


@dataclass(frozen=True)
class State:
    """All that an opening may change in its process, beside its own modules."""

    variables: dict[str, str]
    search_path: list[str]
    filters: list[Any]  # Each names its class, which may be one that only the scout has.
    folder: str

    @classmethod
    def now(cls) -> "State":
        filters = [(action, text, _name_of(kind), *place) for action, text, kind, *place in warnings.filters]
        return cls(dict(os.environ), list(sys.path), filters, os.getcwd())

    def restore(self) -> None:
        os.environ.clear()
        os.environ.update(self.variables)
        os.chdir(self.folder)
        self._restore_lists()

    def _restore_lists(self) -> None:
        sys.path[:] = self.search_path
        filters = [(action, text, _warning_class(*name), *place) for action, text, name, *place in self.filters]
        warnings.resetwarnings()
        warnings.filters.extend(filters)  # type: ignore[attr-defined]

    def follow(self, earlier: "State") -> None:
        """Make in this process the changes that have led from `earlier` to this state."""
        for name in earlier.variables.keys() - self.variables.keys():
            os.environ.pop(name, None)
        os.environ.update(self.variables.items() - earlier.variables.items())
        self._restore_lists()


def _name_of(kind: Any) -> tuple[str, str]:
    """`warnings.simplefilter` also takes a tuple of classes."""
    return ("", repr(kind)) if isinstance(kind, tuple) else (kind.__module__, kind.__qualname__)


def _warning_class(module: str, name: str) -> Any:
    """Return a stand-in if this process lacks the class. Nothing here can then warn with it."""
    for _, _, kind, _, _ in warnings.filters:
        if _name_of(kind) == (module, name):
            return kind
    found = getattr(sys.modules.get(module), name, None)
    return found if isinstance(found, type) else type(name, (Warning,), {"__module__": module})


@dataclass
class Step:
    """One import that has been made in advance."""

    statement: Statement
    before: State
    after: State
    modules: dict[str, ModuleType] = field(default_factory=dict)  # Each is hidden until the step is replayed.
    attributes: list[tuple[dict[str, Any], str, ModuleType]] = field(default_factory=list)  # Those in older packages.
    read: set[str] = field(default_factory=set)  # The variables that Python code has asked for.
    read_prefixes: set[str] = field(default_factory=set)  # Code has looked for all variables that begin so.
    output: dict[int, bytes] = field(default_factory=dict)  # What was written to descriptors 1 and 2.
    logged: dict[tuple[str, int], bool] = field(default_factory=dict)  # Whether a logger took a message of a level.
    draws: int = 0  # How many words were drawn from Python's global generator.
    unseeded: list[random.Random] = field(default_factory=list)  # Generators that were seeded by the system.
    thread_pools: list[Any] = field(default_factory=list)  # threadpoolctl's controller for each that was loaded.

    def difference(self, given: Given) -> str | None:
        """Say what is not as it was when the import was made, as far as that could matter to it."""
        now = State.now()
        for name in sorted(now.variables.keys() | self.before.variables.keys()):
            values = now.variables.get(name), self.before.variables.get(name)
            if values[0] == values[1] or values == given.get(name):
                continue
            if name in self.read or name.startswith(tuple(self.read_prefixes)) or environment.is_read_at_import(name):
                return f"another value of {name}"
        if now.search_path != self.before.search_path:
            return "another sys.path"
        if now.filters != self.before.filters:
            return "other warning filters"
        if now.folder != self.before.folder:
            return "another working directory"
        has_handlers = bool(logging.root.handlers)
        for (name, level), was_taken in self.logged.items():
            if logging.getLogger(name).isEnabledFor(level) != was_taken or (was_taken and has_handlers):
                return "other settings of logging"
        return None

    def hide(self) -> None:
        for name in self.modules:
            sys.modules.pop(name, None)
        for namespace, name, _ in self.attributes:  # numpy imports `random` only if it lacks the attribute.
            namespace.pop(name, None)

    def show(self) -> None:
        sys.modules.update(self.modules)
        for namespace, name, module in self.attributes:
            namespace[name] = module

    def replay(self) -> str | None:
        """Leave the process as the import would. Return the file that the path leads to instead, if there is one."""
        self.show()
        for file in shadows.find({name for name in self.modules if "." not in name}, sys.path).values():
            return file
        self.after.follow(self.before)
        if self.draws:
            random.getrandbits(32 * self.draws)
        for generator in self.unseeded:
            generator.seed()
        import_hooks.repair(self.modules)
        if "torch" in self.modules:
            python_hooks.reorder_main_after_torch()
        return None
