"""Finds the loops within which the program has called `fit` or `train`, from the source of each frame."""

import ast
import functools
import linecache
import numbers
import os
import re
import sys
import traceback
import types
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from orchestrate.integrations.resume import traits
from orchestrate.training import group
from orchestrate.util import configs

_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)
_SCOPES = (ast.FunctionDef, ast.AsyncFunctionDef, ast.Lambda)
_IS_INLINED = sys.version_info >= (3, 12)  # Before that, a comprehension has a frame of its own.
_MAPPERS = ("map", "starmap")
Loop = dict[str, Any]  # The plain values of its variables in this turn. A `while` loop has none.


def around_the_call() -> list[Loop]:
    """Return the loops from the program's first frame on, its own and those of the libraries in between."""
    programs = traits.program_frames()
    found: list[Loop] = []
    for frame, line in traceback.walk_stack(sys._getframe()):
        if not frame.f_globals.get("__name__", "").startswith("orchestrate."):
            for names in _loops_at(frame.f_code.co_filename, frame.f_code.co_name, line):
                found.append(_values(frame, names) if frame in programs else {})
        if not programs or frame is programs[-1]:
            break
    return found


def turn(loops: list[Loop], folders: Iterable[str], hyperparameters: Mapping[str, Any]) -> str | None:
    """Return a checksum of the loops' values, if a value of each loop shows in a folder or a hyperparameter."""
    text = " ".join(folder.replace(str(group.job_dir()), "").replace(os.getcwd(), "") for folder in folders)
    leaves = configs.leaves(_as_dicts(hyperparameters))
    settings = [(str(path[-1]), value) for path, value in leaves if not isinstance(value, dict)]
    shown = []
    for loop in loops:
        values = [str(value) for name, value in loop.items() if _shows(name, value, text, settings)]
        if not values:
            return None
        shown.append(values)
    return traits.of({"turn": shown})["turn"]


def _shows(name: str, value: Any, folders: str, settings: list[tuple[str, Any]]) -> bool:
    """A small whole number equals some hyperparameter by chance, so it counts only under the same name."""
    for key, setting in settings:
        if setting == value and (key == name or not isinstance(value, numbers.Integral)):
            return True
    text = str(value)
    alike = r"[\d.]" if text[:1].isdigit() else "[A-Za-z]"
    return bool(text and re.search(rf"(?<!{alike})0*{re.escape(text)}(?!{alike})", folders))


def _as_dicts(value: Any) -> Any:
    """Return a config of any kind as nested dicts of numbers and texts. No interpolation is resolved."""
    if isinstance(value, numbers.Real | str):
        return value
    return {key: _as_dicts(item) for key, item in traits.as_dict(value).items()}


def _values(frame: types.FrameType, names: Iterable[str]) -> Loop:
    values = {name: frame.f_locals.get(name) for name in names}
    return {name: value for name, value in values.items() if isinstance(value, numbers.Real | str | os.PathLike)}


@functools.cache
def _loops_at(file: str, function: str, line: int) -> list[list[str]]:
    """Return the names of the variables of each loop that holds the line, within its own function."""
    if file.startswith("<frozen "):
        return []
    source = "".join(linecache.getlines(file))
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        source = ""
    if not source:
        return [[]]  # Nothing shows that there is no loop.
    loops: list[list[str]] = []
    for node in _holding(tree, line):
        if isinstance(node, _SCOPES) and function == getattr(node, "name", "<lambda>"):
            loops = []
        elif isinstance(node, ast.For | ast.AsyncFor):
            loops.append(_names(node.target))
        elif isinstance(node, _COMPREHENSIONS) and (function.endswith(("comp>", "expr>")) or _IS_INLINED):
            loops += [_names(each.target) for each in node.generators]
        elif isinstance(node, ast.While) or (isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_MAPPERS)):
            loops.append([])
    return loops


def _holding(node: ast.AST, line: int) -> Iterator[ast.AST]:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", line) <= line <= getattr(child, "end_lineno", line):
            yield child
            yield from _holding(child, line)


def _names(target: ast.AST) -> list[str]:
    return [each.id for each in ast.walk(target) if isinstance(each, ast.Name)]
