"""Where the command and the Python API hand a request over."""

import contextlib
import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from orchestrate.plan.request import Request, Resumption
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.util import processes, system
from orchestrate.util.errors import Refused, exit_on_refusal


def serve(request: Request | Resumption) -> None:
    """Serve it in this process. A detached run's folder is then all that stdout has."""
    if isinstance(request, Resumption):
        from orchestrate.study.resuming import as_search

        with exit_on_refusal():
            request = as_search(request) or request
    if not request.detach or (isinstance(request, Request) and (request.dry_run or request.only_shows)):
        _serve(request)
        return
    if isinstance(request, Request) and request.search:
        run: RunFolder | None = _search_in_background(request)
    else:
        with _stdout_to_stderr():
            run = _serve(request)
    if run:
        sys.stdout.buffer.write(os.fsencode(run.path) + b"\n")


def _serve(request: Request | Resumption) -> RunFolder | None:
    if isinstance(request, Request):
        from orchestrate.study.launching import launch

        with exit_on_refusal(os_errors=False):
            return launch(request)
    from orchestrate.study.resuming import resume

    with exit_on_refusal():
        return resume(request)


def _search_in_background(request: Request) -> RunFolder:
    """A search needs its launcher to the end. So that is a fork of this process, which returns once trials run."""
    from orchestrate.study.launching import launch

    reader, writer = os.pipe()
    system.flush_output()
    if child := os.fork():
        os.close(writer)
        if folder := os.read(reader, 65536):
            return RunFolder(os.fsdecode(folder))
        raise SystemExit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))

    def let_go(run: RunFolder) -> None:
        print(f"The run goes on. The search's own words are in {shown(run.search_log)}", file=sys.stderr)
        system.flush_output()
        os.setsid()
        for fd, path in enumerate((Path(os.devnull), run.search_log, run.search_log)):
            system.redirect(fd, path)
        os.write(writer, os.fsencode(run.path))

    os.dup2(2, 1)
    with exit_on_refusal(os_errors=False):
        launch(request, let_go)
    raise SystemExit(0)


@contextlib.contextmanager
def _stdout_to_stderr() -> Iterator[None]:
    """The program may print while it is imported."""
    saved = os.dup(1)
    os.dup2(2, 1)
    try:
        yield
    finally:
        system.flush_output()
        os.dup2(saved, 1)
        os.close(saved)


def serve_in_child(request: Request | Resumption) -> str:
    """Serve a detached request, and return the run's folder.

    Planning imports the user's program and takes Hydra over, and the caller's process must stay as it is.
    """
    message = pickle.dumps(([os.path.abspath(entry) for entry in sys.path], request))
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err:  # Its children might keep a pipe open.
        code = subprocess.run(processes.engine_command("serve"), input=message, stdout=out, stderr=err).returncode
        out.seek(0)
        err.seek(0)
        folder, said = os.fsdecode(out.read()).removesuffix("\n"), err.read().decode(errors="backslashreplace")
    if code == 2:
        raise Refused(f"\n{said}".rpartition("\nerror: ")[2].strip())
    if code or not folder:
        raise RuntimeError(f"it was not submitted whole:\n{said}")
    sys.stderr.write(said.partition("The run goes on.")[0])  # These are its warnings.
    return folder


def child_main() -> int:
    sys.path[:], request = pickle.load(sys.stdin.buffer)
    serve(request)
    sys.stdout.flush()
    return 0
