"""Runs in a rank, or in a process that it has started: lets `attach` be the terminal that pdb lacks there.

`breakpoint()`, `pdb.set_trace()` and `torch.distributed.breakpoint()` all come to `Pdb.interaction`. That is where
we step in.
"""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from types import FrameType, TracebackType
from typing import Any

from orchestrate.job.rank import stop_signal
from orchestrate.runs import verdicts
from orchestrate.util import environment, patching, stacks

_CALLED_AT = "_orchestrate_called_at"


def install() -> None:
    patching.after_import("pdb", functools.partial(patching.attempt, "`attach`", _patch, "debugger"))


@functools.cache
def _patch() -> None:
    kind = sys.modules["pdb"].Pdb
    original = kind.set_trace

    @functools.wraps(original)
    def set_trace_noting_line(debugger: Any, frame: FrameType | None = None, **options: Any) -> None:
        """Before Python 3.13, pdb stops only at the line after the breakpoint."""
        frame = frame or sys._getframe(1)
        setattr(debugger, _CALLED_AT, stacks.where(list(map(stacks.describe, stacks.walk(frame)))))
        original(debugger, frame, **options)

    patching.wrap_all([(kind, "interaction", _interact)])
    kind.set_trace = set_trace_noting_line


def set_trace() -> None:
    """`PYTHONBREAKPOINT` names this function for a Python that a shell script starts, and that we never see."""
    import pdb

    _patch()
    pdb.Pdb().set_trace(sys._getframe(1))


def post_mortem(error: BaseException) -> None:
    """Wait for `attach` where the error was raised, unless that only tells of a stop or of another rank's end."""
    import bdb
    import pdb

    error = stacks.unwrapped(error)
    is_own = isinstance(error, Exception) and not isinstance(error, bdb.BdbQuit)
    if not is_own or stop_signal.has_arrived() or verdicts.tells_of_a_peer(str(error), type(error).__name__):
        return
    debugger = pdb.Pdb()
    debugger.reset()
    _take_over(debugger).error = error
    with contextlib.suppress(KeyboardInterrupt):  # The error is still the job's cause.
        debugger.interaction(None, stacks.from_program_on(error.__traceback__))


def _interact(
    original: Callable[..., None], debugger: Any, frame: FrameType | None, trace: TracebackType | None
) -> None:
    from orchestrate.job.rank.debugger_session import Session

    if not isinstance(debugger.stdin, Session) and not _lacks_a_terminal(debugger):
        original(debugger, frame, trace)
        return
    session = _take_over(debugger)
    with session.serving(debugger, vars(debugger).pop(_CALLED_AT, "")):
        original(debugger, frame, trace)
    is_stepping = frame is not None and not debugger.quitting and debugger.stoplineno != -1
    has_quit = frame is not None and debugger.quitting
    if has_quit:
        session.fail(f"was ended by `quit` in the debugger, at {session.place}")
    if not is_stepping:
        session.resume(may_stop_again=bool(debugger.breaks) and not has_quit, has_quit=has_quit or frame is None)
    error = session.take_interruption()
    if error and frame is not None:
        raise error


def _lacks_a_terminal(debugger: Any) -> bool:
    """A debugger with an input of its own, or a prompt of its own as IPython's, is left alone."""
    import cmd

    if environment.DEBUGGER not in os.environ or type(debugger).cmdloop is not cmd.Cmd.cmdloop:
        return False
    try:
        return os.path.samestat(os.fstat(debugger.stdin.fileno()), os.stat(os.devnull))
    except (OSError, ValueError, AttributeError):  # The input is no file.
        return False


def _take_over(debugger: Any) -> Any:
    from orchestrate.job.rank.debugger_session import Session

    debugger.stdin = debugger.stdout = Session.of_this_thread()
    debugger.use_rawinput = False
    debugger.nosigint = True  # After `continue`, Ctrl-C is still to stop the job.
    return debugger.stdin
