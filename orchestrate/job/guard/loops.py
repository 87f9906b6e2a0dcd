"""Runs in the guard: tells from the source whether a thread that keeps waking on one line is getting anywhere.

`for name in names: download(name)` and `while not exists(path): sleep(1)` both stand on one line, and use no CPU.
The variables would tell them apart, but we may not read those. The kind of loop tells it nearly as well.
"""

import ast
import functools
from collections.abc import Sequence
from enum import Enum, auto
from pathlib import Path

from orchestrate.util import stacks
from orchestrate.util.stacks import Frame

_POOLS = ("futures/thread.py", "futures/_base.py", "multiprocessing/pool.py")
_FOR_LOOPS = (ast.For, ast.AsyncFor, ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


class Loop(Enum):
    COUNTS = auto()  # Each round takes a next item, or adds to a variable.
    STORES = auto()  # Each round assigns something, which may or may not be new.
    POLLS = auto()  # The loop only waits, or there is no loop at all.


def innermost(stack: Sequence[Frame]) -> Loop:
    """Return the kind of loop that wakes this thread. A library's matters only if it sleeps, or is a pool's."""
    if stacks.waits_for_worker(stack):  # The workers' own progress is what counts.
        return Loop.POLLS
    for frame in reversed(stack):
        loop = _loop_at(frame.file, frame.line) if _may_matter(frame.file) else None
        if loop is None:
            continue
        if stacks.is_users(frame.file):
            return _kind(loop)
        if _sleeps(loop):
            return Loop.POLLS
        if frame.file.endswith(_POOLS):
            return Loop.COUNTS
    return Loop.POLLS


@functools.cache
def _may_matter(file: str) -> bool:
    if stacks.is_users(file) or file.endswith(_POOLS):
        return True
    try:
        return b"sleep" in Path(file).read_bytes()
    except OSError:  # The code has no file.
        return False


def _kind(loop: ast.AST) -> Loop:
    parts = list(ast.walk(loop))
    if isinstance(loop, _FOR_LOOPS) or any(isinstance(part, ast.AugAssign) for part in parts):
        return Loop.COUNTS
    if any(isinstance(getattr(part, "ctx", None), ast.Store) for part in parts):
        return Loop.STORES
    return Loop.POLLS


def _sleeps(loop: ast.AST) -> bool:
    calls = (part.func for part in ast.walk(loop) if isinstance(part, ast.Call))
    return any("sleep" in (getattr(call, "id", ""), getattr(call, "attr", "")) for call in calls)


@functools.lru_cache(256)
def _loop_at(file: str, line: int) -> ast.AST | None:
    """Return the innermost loop around a line, within the function that the line belongs to."""
    try:
        nodes: list[ast.AST] = [stacks.parse(Path(file).read_bytes())]
    except (OSError, SyntaxError, ValueError):  # The code has no file, or that has been edited since.
        return None
    found = None
    for node in nodes:  # Each node comes after those that enclose it.
        if isinstance(node, (ast.While, *_FOR_LOOPS)):
            found = node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            found = None
        nodes += [child for child in ast.iter_child_nodes(node) if _may_hold(child, line)]
    return found


def _may_hold(node: ast.AST, line: int) -> bool:
    return bool(getattr(node, "lineno", line) <= line <= getattr(node, "end_lineno", line))
