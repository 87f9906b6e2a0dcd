"""Reads the first lines of a program, without running them, to tell whether preloaded modules could change it."""

import ast
import os
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from importlib.machinery import ModuleSpec, PathFinder
from pathlib import Path

from orchestrate.runs.records import Program
from orchestrate.util import processes, stacks

# To import any of these is to import torch.
_BUILT_ON_TORCH = frozenset(
    {"torch", "torchvision", "torchaudio", "torchmetrics", "lightning", "pytorch_lightning", "accelerate", "timm"}
)
# Source that mentions one of these may decide, even after its import of torch, what a later import does.
_STEERS_IMPORTS = re.compile(
    rb"sys\.path\b(?!\.append)|addsitedir|setup_root"
    rb"|TORCH_?(DYNAMO|INDUCTOR|COMPILE|LOGS)|['\"]torch['\"] +(not +)?in\b"
)


@dataclass(frozen=True)
class Scan:
    """What a program does up to its import of torch."""

    imports_torch_first: bool  # Only imports, definitions and constants come before its import of torch.
    steers_imports: bool

    @property
    def suits_warm_torch(self) -> bool:
        return self.imports_torch_first and not self.steers_imports


class _Step(Enum):
    INERT = auto()  # The statement only binds names.
    IMPORTS_TORCH = auto()
    MAY_ACT = auto()


def read(program: Program, task: str = "") -> Scan:
    """`task` is the `_target_` of the built-in app, which is the first thing of the user's that a rank imports."""
    reader = _Reader(program.sys_path)
    if task:
        step = reader.module(task)
    elif program.is_module:
        step = reader.module(f"{program.target}.__main__")
    elif program.runner == "exec":
        step = _Step.MAY_ACT
    else:
        step = reader.file(program.target, package="")
    return Scan(step is _Step.IMPORTS_TORCH, reader.steers_imports)


def gains_from_warm_torch(program: Program) -> bool:
    """Return whether a queue should import torch for this program. The built-in app's task is not known yet."""
    return (program.kind == "function" and os.path.isdir(program.target)) or read(program).suits_warm_torch


class _Reader:
    """Follows the program's imports through the user's own modules, in the order in which Python would."""

    def __init__(self, search_path: list[str]) -> None:
        self._search_path = search_path
        self._seen: set[str] = set()
        self.steers_imports = False

    def module(self, name: str) -> _Step:
        """Read each package on the way to a dotted name, which may end in something that is no module."""
        for spec in self._specs(name):
            if not spec.origin:
                continue
            step = self.file(spec.origin, spec.parent or "")
            if step is not _Step.INERT:
                return step
        return _Step.IMPORTS_TORCH if name.partition(".")[0] in _BUILT_ON_TORCH else _Step.INERT

    def _specs(self, name: str) -> Iterator[ModuleSpec]:
        """Yield the packages and the module that the name passes through, as far as they are the user's or ours."""
        parts = name.split(".")
        folders = self._search_path
        is_ours = parts[0] == "orchestrate"
        if parts[0] in sys.builtin_module_names:
            return
        for depth, part in enumerate(parts, 1):
            if is_ours and depth == 1:  # Every rank has imported that package already.
                folders = [str(processes.package_in_use())]
                continue
            spec = PathFinder.find_spec(part, folders)
            if spec is None or (spec.origin and not (is_ours or stacks.is_users(spec.origin))):
                return
            folders = list(spec.submodule_search_locations or ())
            spec.name = ".".join(parts[:depth])
            yield spec

    def file(self, path: str, package: str) -> _Step:
        if path in self._seen:
            return _Step.INERT
        self._seen.add(path)
        try:
            source = Path(path).read_bytes()
            body = stacks.parse(source).body
        except (OSError, SyntaxError, ValueError):  # Python will say what is wrong with it.
            return _Step.MAY_ACT
        self.steers_imports |= bool(_STEERS_IMPORTS.search(source))
        return self._block(body, package)

    def _block(self, statements: list[ast.stmt], package: str) -> _Step:
        for statement in statements:
            for step in self._steps(statement, package):
                if step is not _Step.INERT:
                    return step
        return _Step.INERT

    def _steps(self, statement: ast.stmt, package: str) -> Iterator[_Step]:
        match statement:
            case ast.Import(names):
                yield from (self.module(alias.name) for alias in names)
            case ast.ImportFrom(module, names, level):
                base = package.rsplit(".", level - 1)[:1] if level else []
                yield from (self.module(".".join(filter(None, [*base, module, alias.name]))) for alias in names)
            case ast.Try(body, handlers, otherwise, finally_):
                yield self._block(body, package)
                rest = [*(each for handler in handlers for each in handler.body), *otherwise, *finally_]
                if self._block(rest, package) is not _Step.INERT:  # The rest may or may not run.
                    yield _Step.MAY_ACT
            case ast.If(ast.Name("TYPE_CHECKING"), _, otherwise):
                yield self._block(otherwise, package)
            case ast.ClassDef(body=body):
                yield self._block(body, package)
            case ast.FunctionDef() | ast.AsyncFunctionDef() | ast.Pass() | ast.Expr(ast.Constant()):
                pass
            case ast.Assign([ast.Name()]) | ast.AnnAssign(ast.Name()) if not _calls_anything(statement):
                pass
            case _:
                yield _Step.MAY_ACT


def _calls_anything(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Call) for node in ast.walk(statement))
