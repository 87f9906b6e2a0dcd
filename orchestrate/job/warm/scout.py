"""The scout: a fork that runs a program's opening as far as the next library that has yet to be imported."""

import gc
import importlib
import os
import pickle
import re
import select
import signal
import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import NoReturn

from orchestrate.job.warm import shadows
from orchestrate.job.warm.opening import Watch
from orchestrate.job.warm.steps import State, Statement, Step
from orchestrate.util import environment, processes, stacks, system

_LONGEST_S = 20
# The CPU time for which a scout runs after its last step. Each further one, and each rank, would be traced as long.
_COMPUTING_S = 3
_COMPUTING_AFTER_TORCH_S = 0.7
_EDIT_OF_PATH = re.compile(rb"sys\.path\b(?!\.append)|addsitedir|setup_root")
_SETTING_OF_A_VARIABLE = re.compile(
    rb"""environ\[["'](\w+)["']\] *\+?=[^=]|(?:setdefault|putenv)\(["'](\w+)|\b(TORCH\w+)"""
)


@dataclass(frozen=True)
class Request:
    """The opening has come to an import for which there is no step."""

    statement: Statement
    state: State
    loaded: frozenset[str]  # The packages that the opening has imported by itself.


@dataclass(frozen=True)
class End:
    reason: str
    has_used_all_steps: bool = True
    shadow: str | None = None  # The opening's path leads to this file, in the place of a module that we have loaded.
    edits_path: bool = False  # The program's files mention that, and may do it after the opening.
    variables: frozenset[str] = frozenset()  # The files set these, maybe after the opening too.

    @property
    def is_at_an_import(self) -> bool:
        return " imports " in self.reason


@dataclass(frozen=True)
class _Lack:
    """The opening has come to a package that this process would have had for a Hydra program."""

    package: str


@dataclass(frozen=True)
class Opening:
    name: str
    prepare: Callable[[], None]  # Sets the scout up as the program's process.
    run: Callable[[], object]


def send(opening: Opening, steps: Sequence[Step], excluded: Mapping[Statement, str], seeks: str = "") -> Request | End:
    """With `seeks`, the scout itself imports all libraries but the one of that name."""
    while isinstance(found := _send_once(opening, steps, excluded, seeks), _Lack):
        importlib.import_module(found.package)
    return found


def _send_once(
    opening: Opening, steps: Sequence[Step], excluded: Mapping[Statement, str], seeks: str
) -> Request | End | _Lack:
    reader, writer = os.pipe()
    pid = processes.fork(lambda: _Scout(steps, excluded, seeks, writer).run(opening))
    os.close(writer)
    with open(reader, "rb") as pipe:
        is_in_time = bool(select.select([pipe], [], [], _LONGEST_S)[0])
        answer = pipe.read() if is_in_time else b""
    processes.send(pid, signal.SIGKILL)
    processes.wait_for(pid)
    if not answer:
        return End(f"the program {'crashes' if is_in_time else f'runs for over {_LONGEST_S} s'}")
    found: Request | End | _Lack = pickle.loads(answer)
    return found


def _stand_ins() -> dict[str, str]:
    """Return variables that an opening may count on. A leading zero tells the threads from a count that it sets."""
    zeros = ("RANK", "LOCAL_RANK", "GROUP_RANK", "MASTER_PORT", environment.ATTEMPT)
    others = {"WORLD_SIZE": "1", "LOCAL_WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "01"}
    values = dict.fromkeys(zeros, "0") | others
    return {name: value for name, value in values.items() if name not in os.environ}


class _Scout(Watch):
    def __init__(self, steps: Sequence[Step], excluded: Mapping[Statement, str], seeks: str, answers: int) -> None:
        self._stand_ins: Mapping[str, str] = _stand_ins()
        super().__init__(steps, {name: (value, None) for name, value in self._stand_ins.items()}, excluded)
        self._steps_left = len(steps)
        self._seeks = seeks
        self._answers = answers
        self._loaded_before = shadows.loaded_by_us()

    def run(self, opening: Opening) -> int:
        for fd in (0, 1, 2):
            system.redirect(fd, os.devnull)
        gc.freeze()  # A collection would walk, and so copy, all that has been imported.
        os.environ.update(self._stand_ins)
        stacks.note_preloaded()
        opening.prepare()
        self._limit_computing()
        self.start()
        try:
            opening.run()
        except BaseException as error:
            self.abandon()
            self.on_end(f"the program raises {type(error).__name__}")
        self.abandon()
        self.on_end("the program ends")

    def on_replay(self, step: Step) -> None:
        self._steps_left -= 1
        self._limit_computing()

    def _limit_computing(self) -> None:
        if not self._steps_left:
            signal.signal(signal.SIGVTALRM, lambda *_: self._end("computes for long"))
            seconds = _COMPUTING_AFTER_TORCH_S if "torch" in sys.modules else _COMPUTING_S
            signal.setitimer(signal.ITIMER_VIRTUAL, seconds)

    def abandon(self) -> None:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        super().abandon()

    def on_dependency(self, package: str) -> None:
        if package not in self._loaded_before:
            self.abandon()
            self._answer(_Lack(package))

    def on_new_import(self, statement: Statement) -> None:
        if self._seeks and self._seeks != statement.package:
            self._limit_computing()
            return
        loaded = frozenset(name.partition(".")[0] for name in sys.modules)
        self.abandon()
        state = State.now()
        if self._steps_left:
            self.on_end(f"the program imports {statement.name} out of turn")
        variables = dict(state.variables.items() - self._stand_ins.items())
        self._answer(Request(statement, replace(state, variables=variables), loaded))

    def on_end(self, reason: str) -> NoReturn:
        shadowing = shadows.find(self._loaded_before, sys.path).values()
        files = [vars(module).get("__file__") for module in stacks.users_modules()]
        sources = [Path(file).read_bytes() for file in files if file and file.endswith(".py")]
        variables = {b"".join(found).decode() for source in sources for found in _SETTING_OF_A_VARIABLE.findall(source)}
        edits_path = any(map(_EDIT_OF_PATH.search, sources))
        self._answer(End(reason, not self._steps_left, min(shadowing, default=None), edits_path, frozenset(variables)))

    def _answer(self, answer: Request | End | _Lack) -> NoReturn:
        with open(self._answers, "wb") as pipe:
            pickle.dump(answer, pipe)
        os._exit(0)
