"""Where the command and the Python API hand a request over."""

import contextlib
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orchestrate.console.screen import Screen
from orchestrate.launch.request import LaunchRequest, ResumeRequest
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.util import processes, system
from orchestrate.util.errors import Refused, RefusedExit, exit_on_refusal

Request = LaunchRequest | ResumeRequest


def serve(request: Request, gives_advice: bool = True) -> None:
    """Serve it in this process. A detached run's folder is then all that stdout has."""
    Screen.gives_advice = gives_advice
    if run := _serve(request):
        sys.stdout.buffer.write(os.fsencode(run.path) + b"\n")


def _serve(request: Request) -> RunFolder | None:
    """Return the run if it is detached."""
    if isinstance(request, LaunchRequest):
        return _launch(request)
    from orchestrate.launch import resume

    with exit_on_refusal():
        search = resume.as_search(request)
    if search:
        return _launch(search)
    with _stdout_kept_clean(request.detach), exit_on_refusal():
        run = resume.resume(request)
    return run if request.detach else None


def _launch(request: LaunchRequest) -> RunFolder | None:
    with exit_on_refusal():
        request.check()
        if request.stage.runs:
            from orchestrate.launch import stage

            request = stage.with_awaited(request)
    if request.is_detached and request.search and not request.stage.awaited:
        from orchestrate.launch import drivers

        search = drivers.start_search(request)
        Screen().advise(f"The run goes on. The search's own words are in {shown(search.driver_log)}")
        return search
    from orchestrate.launch import start

    with _stdout_kept_clean(request.is_detached), exit_on_refusal(os_errors=False):
        run = start.launch(request)
    return run if request.is_detached else None


@contextlib.contextmanager
def _stdout_kept_clean(is_detached: bool) -> Iterator[None]:
    """The program may print while it is imported, and a script may be reading the run's folder from our output."""
    if not is_detached:
        yield
        return
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        system.flush_output()
        os.dup2(saved, 1)
        os.close(saved)


def serve_in_child(request: Request) -> str:
    """Serve a detached request, and return the run's folder.

    Planning imports the user's program and takes Hydra over, and the caller's process must stay as it is.
    """
    message = pickle.dumps(([os.path.abspath(entry) for entry in sys.path], request))
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:  # A driver might keep a pipe open.
        # The child's exit status is lost to a caller that ignores SIGCHLD, so only its answer counts.
        subprocess.run(processes.engine_command("api"), input=message, stdout=out, stderr=err)
        out.seek(0)
        err.seek(0)
        answer = out.read()
        said = err.read().decode(errors="backslashreplace")
    if not answer:
        raise RuntimeError(f"it was not submitted whole:\n{said}")
    if isinstance(found := pickle.loads(answer), Refused):
        raise found
    sys.stderr.write(said)  # The launch's warnings.
    return str(found)


def serve_for_api() -> int:
    """Write the run's folder, or the refusal, to stdout as a pickle."""
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    Screen.gives_advice = False
    sys.path[:], request = pickle.load(sys.stdin.buffer)
    answer: Path | Refused
    with open(os.dup(1), "wb") as out:
        os.dup2(2, 1)
        try:
            run = _serve(request)
            assert run
            answer = run.path
        except RefusedExit as refusal:
            answer = Refused(refusal.message)
        pickle.dump(answer, out)
    return 0
