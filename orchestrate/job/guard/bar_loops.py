"""Runs in the guard: tells from the source whether the program's tqdm bar spans its outermost loop, or lies within.

The bar of a first epoch looks just like that of a whole job.
"""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path

from orchestrate.job.guard.bars import Span
from orchestrate.util import stacks
from orchestrate.util.stacks import Frame

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_MAKERS = ("tqdm", "trange")


def span_of_bar(stack: Sequence[Frame]) -> Span:
    is_in_loop = False
    has_open_bar = False  # A bar was made outside all loops, and given a name.
    for frame in stack:
        if not stacks.is_users(frame.file):
            continue
        for node in _passed(_function_at(frame), frame.line):
            if is_in_loop and _makes_bar(node):
                return Span.EPOCH
            if isinstance(node, ast.Assign | ast.AnnAssign) and _makes_bar(node.value):
                has_open_bar = True
            elif isinstance(node, ast.With) and _holds(node, frame.line):
                has_open_bar |= any(_makes_bar(item.context_expr) for item in node.items)
            elif isinstance(node, ast.For | ast.While) and _holds(node, frame.line) and not is_in_loop:
                header = node.iter if isinstance(node, ast.For) else node.test
                if has_open_bar or any(map(_makes_bar, ast.walk(header))):
                    return Span.JOB
                is_in_loop = True
    return Span.UNKNOWN


def _function_at(frame: Frame) -> ast.AST:
    """Return the innermost function that holds the frame's line, or else the module."""
    try:
        found: ast.AST = stacks.parse(Path(frame.file).read_bytes())
    except (OSError, SyntaxError, ValueError):  # The code has no file, or that has been edited since.
        return ast.Pass()
    for node in ast.walk(found):
        if isinstance(node, _FUNCTIONS) and _holds(node, frame.line):
            found = node
    return found


def _passed(scope: ast.AST, line: int) -> Iterator[ast.AST]:
    """Yield a function's nodes up to the line, in order. Loops that are over, and inner functions, are left out."""
    for node in ast.iter_child_nodes(scope):
        is_over = isinstance(node, ast.For | ast.While) and not _holds(node, line)
        if getattr(node, "lineno", line) <= line and not is_over and not isinstance(node, (*_FUNCTIONS, ast.ClassDef)):
            yield node
            yield from _passed(node, line)


def _holds(node: ast.stmt, line: int) -> bool:
    return node.lineno <= line <= (node.end_lineno or node.lineno)


def _makes_bar(node: ast.AST | None) -> bool:
    return isinstance(node, ast.Call) and ast.unparse(node.func).endswith(_MAKERS)
