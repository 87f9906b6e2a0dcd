"""Runs in the queue or keeper: makes the imports of a program's opening, for the ranks that will be forked from it."""

import contextlib
import hashlib
import os
import pickle
import re
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any, NoReturn

from orchestrate.job.patches import torch_hooks
from orchestrate.job.warm import inspection, rules, scout
from orchestrate.job.warm.scout import End, Opening, Request
from orchestrate.job.warm.steps import State, Statement, Step
from orchestrate.runs import files, find, packages
from orchestrate.util import environment

# With one of these, importing torch ties its threads to the importer's cores, which are not each rank's.
_BIND_THREADS = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
_OF_THE_COMPILER = re.compile(r"TORCH_?(DYNAMO|INDUCTOR|COMPILE|LOGS)\w*")
_EXCLUDED = "ORCHESTRATE_NOT_PRELOADED"
_REMEMBERED_S = 24 * 3600


@dataclass(frozen=True)
class Template:
    variables: dict[str, str]  # The variables with which the opening began.
    steps: list[Step]
    excluded: dict[Statement, str]  # Each with what its import does.
    end: End  # Why there are no more steps.
    read_by_compiler: set[str]
    holders_of_main: list[tuple[dict[str, Any], str]]  # dill, for one, keeps `__main__`, of which a rank has a new one.

    @property
    def has_torch(self) -> bool:
        return _has_torch(self.steps)


def build(opening: Opening, variables: dict[str, str]) -> Template:
    """The process must be able to start anew: it does so, without that import, if one has spoilt it.

    `variables` are the job's own.
    """
    handed_on = os.environ.pop(_EXCLUDED, "")
    original = State.now()
    exclusions = _Exclusions(original, opening, variables, handed_on)
    start = _as_the_program_begins(variables)
    steps: list[Step] = []
    while True:
        start.restore()
        found = _scout(opening, steps, exclusions.statements)
        if isinstance(found, End):
            break
        steps.append(_make_import(found, exclusions))
        original.restore()
        known = {pool.filepath for step in steps for pool in step.thread_pools}
        steps[-1].thread_pools = [pool for pool in torch_hooks.thread_pools() if pool.filepath not in known]
    if not found.has_used_all_steps:
        exclusions.start_anew_without(steps[-1].statement, f"cannot be replayed ({found.reason})")
    read_by_compiler = _add_compiler(steps[-1], found, exclusions) if _has_torch(steps) else set()
    original.restore()
    return Template(start.variables, steps, exclusions.statements, found, read_by_compiler, _holders_of_main())


def forecast(opening: Opening, variables: dict[str, str]) -> str | None:
    """Say why `build` would not come to torch, without importing that."""
    excluded = _Exclusions(State.now(), opening, variables, "").statements
    _as_the_program_begins(variables).restore()
    found = _scout(opening, [], excluded, seeks="torch")
    return why_without_torch(found) if isinstance(found, End) else None


def fits(template: Template, opening: Opening, inherited: dict[str, str], variables: dict[str, str]) -> bool:
    """Return whether `build` would make the same imports for this opening, after a start with `inherited`."""
    original = State.now()
    replace(original, variables=inherited).restore()
    _as_the_program_begins(variables).restore()
    found = _scout(opening, template.steps, template.excluded)
    original.restore()
    return isinstance(found, End) and replace(found, reason=template.end.reason) == template.end


def why_without_torch(end: End) -> str:
    return end.reason if end.is_at_an_import else f"{end.reason} before it imports torch"


def _as_the_program_begins(variables: dict[str, str]) -> State:
    state = State.now()
    environment.undo_opening(state.variables)
    return replace(state, variables=state.variables | variables)


def _scout(opening: Opening, steps: list[Step], excluded: dict[Statement, str], seeks: str = "") -> Request | End:
    found = scout.send(opening, steps, excluded, seeks)
    if isinstance(found, Request) and (bound := _BIND_THREADS.intersection(found.state.variables)):
        return End(f"the program has {min(bound)} set")
    return found


def _has_torch(steps: list[Step]) -> bool:
    return any("torch" in step.modules for step in steps)


def _make_import(request: Request, exclusions: "_Exclusions") -> Step:
    return inspection.make_import(request, lambda problem: exclusions.start_anew_without(request.statement, problem))


def _add_compiler(last: Step, end: End, exclusions: "_Exclusions") -> set[str]:
    """The first optimizer imports it, which takes as long as torch does. Return the variables that it has read."""
    statement = Statement(torch_hooks.COMPILER)
    set_later = end.variables - last.after.variables.keys()
    is_steered = any(map(_OF_THE_COMPILER.fullmatch, set_later))
    if is_steered or statement in exclusions.statements or torch_hooks.COMPILER in sys.modules:
        return set()
    step = _make_import(Request(statement, last.after, frozenset()), exclusions)
    if set_later & step.read:
        exclusions.start_anew_without(statement, f"reads {min(set_later & step.read)}, which the program sets later")
    last.after = replace(last.after, filters=step.after.filters)
    last.read |= step.read
    last.unseeded += step.unseeded
    return step.read - (step.after.variables.keys() - step.before.variables.keys())


def _holders_of_main() -> list[tuple[dict[str, Any], str]]:
    main = sys.modules["__main__"]
    namespaces = [vars(module) for module in list(sys.modules.values()) if type(module) is ModuleType]
    return [(namespace, name) for namespace in namespaces for name, value in namespace.items() if value is main]


class _Exclusions:
    """The imports that ranks cannot share. They are remembered for a day, so that only one launch pays to find out."""

    def __init__(self, original: State, opening: Opening, variables: dict[str, str], handed_on: str) -> None:
        self._original = original
        conditions = opening.name, sorted(packages.installed(sys.path).items()), sorted(variables)
        key = hashlib.sha256(repr(conditions).encode(errors="backslashreplace")).hexdigest()[:16]
        self._file = find.state_of(Path(original.folder)).with_suffix(f".{key}.imports")
        self.statements: dict[Statement, str] = pickle.loads(bytes.fromhex(handed_on)) if handed_on else self._read()

    def _read(self) -> dict[Statement, str]:
        with contextlib.suppress(OSError, ValueError, TypeError):
            if time.time() - self._file.stat().st_mtime < _REMEMBERED_S:
                lines = [line.split("\t") for line in self._file.read_text().splitlines()]
                return {Statement(name, tuple(fromlist.split())): problem for name, fromlist, problem in lines}
        return {}

    def start_anew_without(self, statement: Statement, problem: str) -> NoReturn:
        self.statements[statement] = problem
        self._original.restore()
        # Without torch or numpy the start is cold, and the user may have mended the cause by the next launch.
        kept = {each: text for each, text in self.statements.items() if each.name not in rules.BASE}
        lines = [f"{each.name}\t{' '.join(each.fromlist)}\t{text}\n" for each, text in kept.items()]
        with contextlib.suppress(OSError):  # The home folder may be read-only.
            self._file.parent.mkdir(parents=True, exist_ok=True)
            files.write_bytes(self._file, "".join(lines).encode(errors="backslashreplace"))
        os.execve(sys.executable, sys.orig_argv, {**os.environ, _EXCLUDED: pickle.dumps(self.statements).hex()})
