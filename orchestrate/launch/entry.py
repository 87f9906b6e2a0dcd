"""Where the command and the Python API hand a request over."""

import contextlib
import json
import os
import pickle
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orchestrate.console.screen import Screen
from orchestrate.launch.request import LaunchRequest, PlanIsReady, ResumeRequest
from orchestrate.runs import find, holds
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.util import processes, system
from orchestrate.util.errors import Refused, RefusedExit, exit_on_refusal

Request = LaunchRequest | ResumeRequest


def serve(request: Request, gives_advice: bool = True) -> None:
    """Serve it in this process. A detached run's folder is then all that stdout has."""
    Screen.gives_advice = gives_advice
    try:
        run = _serve(request)
    except PlanIsReady as ready:
        print(json.dumps(ready.plan, indent=1))
        return
    if run:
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
        _require_no_hold(request)
        if request.stage.runs:
            from orchestrate.launch import stage

            request = stage.with_awaited(request)
    if request.is_detached and request.search and not request.stage.awaited:
        from orchestrate.launch import drivers

        search = drivers.start_search(request)
        Screen().advise(f"The search continues in the background. Its log is {shown(search.driver_log)}")
        return search
    from orchestrate.launch import holding, start

    if request.holds:
        with exit_on_refusal():
            holding.require_free_name(request.run_name())
    with _stdout_kept_clean(request.is_detached or request.as_json), exit_on_refusal(os_errors=False):
        run = start.launch(request)
        if run and request.holds:
            holding.wait_until_granted(run)
    return run if request.is_detached else None


def _require_no_hold(request: LaunchRequest) -> None:
    for word in request.earlier_runs:
        for run in find.matching(word)[:1] or find.matching(word.rpartition("/")[0] or word)[:1]:
            holds.require_program(run)
    if request.inside == request.run_name():
        raise Refused(f"this run would be named {request.inside!r} too, and hide the hold. Give it another --name.")


@contextlib.contextmanager
def _stdout_kept_clean(is_read_by_script: bool) -> Iterator[None]:
    """The program may print while it is imported, and our output may be the run's folder, or a plan."""
    if not is_read_by_script:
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
        raise RuntimeError(f"not all of it was submitted:\n{said}")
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
