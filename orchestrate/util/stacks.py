"""Stacks: whose code a frame is, and how it reads."""

import ast
import functools
import itertools
import linecache
import os
import re
import sys
import sysconfig
import traceback
import warnings
from collections.abc import Sequence
from types import FrameType, ModuleType, TracebackType
from typing import NamedTuple

from orchestrate.util import system

_LIBRARIES = tuple({os.path.realpath(sysconfig.get_path(name)) + os.sep for name in ("stdlib", "platstdlib")})
_BUILT_IN_TASK = re.compile(r"/orchestrate/reference/(trainer|data|models)\.py$")
_DISTRIBUTED = ("distributed/distributed_c10d.py", "distributed/utils.py", "patches/torch_collectives.py")
_COLLECTIVE = re.compile(
    r"(all_|reduce|broadcast|gather|scatter|barrier|monitored_|send|recv|batch_isend|new_group)\w*|init_process_group"
    r"|_verify_param_shape_across_processes|_sync_params_and_buffers|(store|work)\.\w+"
)
_HELPERS = re.compile(
    r"/(concurrent/futures|multiprocessing|asyncio|joblib|utils/data)/|/(queue|subprocess|socket|ssl|http/client)\.py$"
)
_DEBUGGER = re.compile(r"/(bdb|pdb|ipdb|pudb|pydevd\w*)(\.py|/)|/debugpy/")
_preloaded: set[str] = set()


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{os.path.basename(self.file)}:{self.line} in {self.function}" + (f": {source}" if source else "")


def _is_ours(file: str) -> bool:
    """A warm rank has loaded a part of our package from where it is installed, and the rest from the run's copy."""
    in_package = file.startswith(f"{system.PACKAGE}{os.sep}") or system.is_in_a_runs_copy(file)
    return in_package and not _BUILT_IN_TASK.search(file)


@functools.cache
def _distance(file: str) -> int:
    """Return 0 for the user's own code, 1 for an installed package, 2 for torch, and 3 for Python and the launcher."""
    parts = file.split(os.sep)
    if _is_ours(file) or file.startswith("<"):
        return 3
    if "site-packages" in parts or "dist-packages" in parts:
        if "hydra" in parts:
            return 3
        return 2 if "torch" in parts else 1
    return 3 if os.path.realpath(file).startswith(_LIBRARIES) else 0


def is_users(file: str) -> bool:
    return _distance(file) == 0


def is_installed(file: str) -> bool:
    return _distance(file) in (1, 2)


def walk(frame: FrameType | None) -> list[FrameType]:
    """Return a frame and its callers, the outermost first, as in every stack here."""
    return [step for step, _ in traceback.walk_stack(frame)][::-1] if frame else []


def describe(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def from_program_on(trace: TracebackType | None) -> TracebackType | None:
    """Return a traceback without the frames through which we have called the program."""
    while trace and _is_ours(trace.tb_frame.f_code.co_filename):
        trace = trace.tb_next
    return trace


def unwrapped(error: BaseException) -> BaseException:
    """Return the real error, where Hydra has wrapped it."""
    while type(error).__name__ == "InstantiationException" and error.__cause__:
        error = error.__cause__
    return error


def message_of(error: BaseException) -> str:
    lines = traceback.format_exception_only(error)
    return (lines[-1] if isinstance(error, SyntaxError) else "".join(lines)).strip()


def parse(source: bytes) -> ast.Module:
    """Parse a source file without the warnings that Python will print itself when it runs that."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        return ast.parse(source)


def parse_dump(text: str) -> list[list[Frame]]:
    """Return the threads in faulthandler's output. The main thread is the last."""
    threads: list[list[Frame]] = []
    for line in text.encode().decode("unicode_escape", errors="replace").splitlines():
        if re.match(r"(Current thread|Thread|Stack) ", line):
            threads.append([])
        match = re.match(r'  File "(.*)", line (\d+) in (.*)', line)
        if threads and match:
            threads[-1].insert(0, Frame(match[1], int(match[2]), match[3]))
    return [thread for thread in threads if thread]


def parse_traceback(text: str) -> list[Frame]:
    frames = re.findall(r'(?m)^  File "(.*)", line (\d+), in (.*)', text)
    return [Frame(file, int(line), function) for file, line, function in frames]


def where(stack: Sequence[Frame]) -> str:
    """Return the innermost line that is nearest to being the user's own."""
    return str(min(reversed(stack), key=lambda frame: _distance(frame.file))) if stack else ""


def render(stack: Sequence[Frame]) -> str:
    """Return the stack as a traceback prints it, from the program's first frame on."""
    start = max((i for i, frame in enumerate(stack) if frame.file.endswith("rank/hydra_job.py")), default=0)
    frames = list(itertools.dropwhile(lambda frame: _distance(frame.file) == 3, stack[start:])) or stack
    return "".join(traceback.format_list([(*frame, None) for frame in frames])).rstrip("\n")


def render_exception(error: BaseException) -> str:
    """Its traceback, less the launcher's frames, and Hydra's above the program's."""
    report = traceback.TracebackException.from_exception(error)
    frames = [frame for frame in report.stack if not _is_ours(frame.filename)]
    program = list(itertools.dropwhile(lambda frame: _distance(frame.filename) == 3, frames))
    report.stack[:] = program or report.stack
    return "".join(report.format()).rstrip("\n")


def distributed_call(stack: Sequence[Frame]) -> str | None:
    """Return the function of torch.distributed in which this stack blocks."""
    for frame in stack:
        if frame.file.endswith(_DISTRIBUTED) and _COLLECTIVE.fullmatch(frame.function):
            return frame.function
    return None


def waits_for_helpers(stack: Sequence[Frame]) -> bool:
    """Return whether the thread waits for the work of others: a pool, a queue, a process or a socket."""
    return any(
        _HELPERS.search(frame.file) or (frame.function == "join" and frame.file.endswith("/threading.py"))
        for frame in stack
    )


def loads_data(stack: Sequence[Frame]) -> bool:
    return any(frame.file.endswith(("utils/data/dataloader.py", "workers/client.py")) for frame in stack)


def waits_for_worker(stack: Sequence[Frame]) -> bool:
    return any(
        (frame.file.endswith("utils/data/dataloader.py") and frame.function == "_get_data")
        or frame.file.endswith("/orchestrate/workers/client.py")
        for frame in stack
    )


def after_fork(stack: Sequence[Frame]) -> Sequence[Frame]:
    """A forked process begins with its parent's frames, which say nothing of where it is."""
    starts = [index for index, frame in enumerate(stack) if frame.file.endswith("multiprocessing/popen_fork.py")]
    return stack[starts[-1] :] if starts else stack


def is_fetching_a_batch(stack: Sequence[Frame]) -> bool:
    return any(frame.file.endswith("utils/data/_utils/fetch.py") for frame in stack)


def builds_extension(stack: Sequence[Frame]) -> bool:
    is_loading = any(frame.file.endswith("utils/cpp_extension.py") for frame in stack)
    return is_loading and not any(frame.file.endswith("utils/file_baton.py") for frame in stack)


def blocked_import(main: Sequence[Frame], others: Sequence[Sequence[Frame]]) -> str:
    """Return the file that the main thread is importing, if another thread waits for an import to end."""
    if not any(stack and _is_importing(stack[-1]) and stack[-1].function == "acquire" for stack in others):
        return ""
    pairs = itertools.pairwise(main)
    modules = [frame for caller, frame in pairs if _is_importing(caller) and frame.function == "<module>"]
    return os.path.basename(modules[-1].file) if modules else ""


def _is_importing(frame: Frame) -> bool:
    return frame.file == "<frozen importlib._bootstrap>"


def in_debugger(stack: Sequence[Frame]) -> bool:
    return any(_DEBUGGER.search(frame.file) for frame in stack)


def note_preloaded() -> None:
    """No module so far is the user's. To check each of torch's would cost a forked rank 20 ms."""
    _preloaded.update(sys.modules)


def users_modules() -> list[ModuleType]:
    """`__main__`, and every loaded module that is neither installed nor ours."""
    modules = {id(sys.modules["__main__"]): sys.modules["__main__"]}
    for name in [name for name in reversed(list(sys.modules)) if name not in _preloaded]:
        module = sys.modules.get(name)
        if type(module) is not ModuleType:
            continue
        file = vars(module).get("__file__")
        if isinstance(file, str) and is_users(file):
            modules[id(module)] = module
    return list(modules.values())
