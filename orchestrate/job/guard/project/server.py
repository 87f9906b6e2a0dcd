"""The guard's thread that answers the views of the job's Python processes, and ends a rank whose files have changed."""

import contextlib
import os
import select
import signal
import socket
import struct
import threading
import time
import uuid

from orchestrate.job.guard.project.judge import Changed, Judge
from orchestrate.job.rank.recorder import Recorder
from orchestrate.job.view import choices, starting
from orchestrate.job.view.snapshot import Snapshot
from orchestrate.runs import files, outputs, packages
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import processes, system
from orchestrate.util.errors import Refused

_CHECK_S = 0.5
_REST_S = 0.05  # Data that lies beside the code may be read without a pause.
_CPU_SHARE = 0.01  # A check reads all of /proc, which takes a while on a busy node.
_QUESTION_S = 2  # A signal handler may interrupt a question, and ask one of its own.
_CREDENTIALS = struct.Struct("iII")


class ProjectWatch:
    """Make it before the rank is forked, and give that its `variables`. Then call `start`, and at the end `finish`."""

    def __init__(self, run: RunFolder, job: Job, folder: AttemptFolder, rank: int | None) -> None:
        """A service has no `rank`, and its guard reports the `failure`."""
        self._run = run
        self._job = job
        self._folder = folder
        self._rank = rank
        self.variables = {starting.VARIABLE: ""}
        self._thread: threading.Thread | None = None
        self.failure: Exception | None = None
        self._listener = -1
        self._rest_s = _REST_S
        copies = {}
        with contextlib.suppress(Refused, OSError):  # The rank will meet the same error, and report it.
            copies = run.copies_for(job)
        if not copies:
            return
        installed = str(system.installed_package())
        self._judge = Judge(Snapshot(copies, left_out=installed), outputs.Outputs(run), is_service=rank is None)
        name = f"orchestrate-{uuid.uuid4().hex}"
        with socket.socket(socket.AF_UNIX) as listener:
            listener.bind("\0" + name)  # A container that shares the host's network need not share its /tmp.
            listener.listen(socket.SOMAXCONN)
            self._listener = listener.detach()  # No object in the forked rank may own it.
        self.variables = {
            starting.VARIABLE: starting.describe(name, installed, str(processes.package_in_use()), copies)
        }

    def start(self, pid: int) -> None:
        if self._listener >= 0:
            self._pid = pid
            self._ended, self._end = os.pipe()
            self._thread = threading.Thread(target=self._serve, daemon=True)
            self._thread.start()

    def finish(self) -> list[str]:
        """Call this once the rank's processes have ended. A failure replaces the rank's outcome. Return warnings."""
        if self._thread is None:
            return []
        os.write(self._end, b"x")
        self._thread.join()
        if self.failure:
            self._record_failure()
        return self._judge.warnings()

    def _serve(self) -> None:
        with socket.socket(fileno=self._listener) as listener:
            try:
                while True:
                    ready = self._wait(listener)
                    if self._ended in ready:
                        break
                    if listener in ready:
                        connection = listener.accept()[0]
                        self._answer(connection)
                        connection.close()
                    else:
                        self._check()
            except Exception as error:  # Whatever it is, the job is no longer watched.
                self.failure = error
                self._record_failure()
                processes.send(self._pid, signal.SIGKILL)
                select.select([self._ended], [], [])  # A process that has asked must wait until it is ended too.
                return
        try:
            self._judge.conclude()
        except Exception as error:
            self.failure = error

    def _check(self) -> None:
        began = time.thread_time()
        self._judge.check()
        self._rest_s = max(_REST_S, (time.thread_time() - began) / _CPU_SHARE)

    def _wait(self, listener: socket.socket) -> list[object]:
        urgent: list[socket.socket | int] = [listener, self._ended]
        watch = self._judge.watch
        if watch is None:
            return list(select.select(urgent, [], [])[0])
        ready = select.select(urgent, [], [], self._rest_s)[0]
        if ready:
            return list(ready)
        changes = [watch.fd] if watch.fd >= 0 else []
        return list(select.select([*urgent, *changes], [], [], _CHECK_S)[0])

    def _answer(self, connection: socket.socket) -> None:
        credentials = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
        pid, user, _ = _CREDENTIALS.unpack(credentials)
        if user != os.geteuid():
            return
        connection.settimeout(_QUESTION_S)
        words: list[str] = []
        with contextlib.suppress(OSError), connection.makefile("rb") as stream:
            words = os.fsdecode(stream.read()).split(choices.SEPARATOR)
        if len(words) > 1:
            answer = self._answer_to(pid, words[0], words[1:])
            with contextlib.suppress(OSError):  # The process has been killed.
                connection.sendall(answer.encode(), socket.MSG_NOSIGNAL)

    def _answer_to(self, pid: int, question: str, words: list[str]) -> str:
        if question not in (choices.OPEN, choices.IMPORT):  # The answer depends on what has just happened.
            self._check()
        if question == choices.START:
            version, search_path, *arguments = words
            self._judge.note_python(pid, arguments, self._config())
            self._note_packages(version, search_path.split(os.pathsep), arguments[0])
        elif question == choices.RUN and not _is_cold_start(words):
            self._judge.note_command(words)
        elif question == choices.OPEN:
            self._judge.note_opened(words[0])
        elif question == choices.IMPORT:
            self._judge.note_import(words[0], files.modified(self._run.launch(self._job.launch).record))
        elif question == choices.WRITE:
            self._judge.note_write(words[0])
        elif question in (choices.STAT, choices.READ):
            return self._judge.choose(words[0], is_to_be_read=question == choices.READ)
        return choices.COPY

    def _config(self) -> str:
        with contextlib.suppress(FileNotFoundError):  # A job may lack this record.
            return files.read_bytes(self._run.job_identity(self._job.number)).decode()
        return ""

    def _note_packages(self, version: str, search_path: list[str], script: str) -> None:
        """A shell script may choose another Python than ours, and then that one's packages count."""
        is_executable = self._rank == 0 and self._run.launch(self._job.launch).program().runner == "exec"
        if is_executable and (script == "-m" or script.endswith(".py")):
            packages.record(self._folder, packages.installed(search_path, version))

    def _record_failure(self) -> None:
        if self._rank is None:
            return
        error = RuntimeError(str(self.failure)) if isinstance(self.failure, Changed) else self.failure
        Recorder(self._folder, self._rank, os.getpid()).note(error=error)


def _is_cold_start(command: list[str]) -> bool:
    """A rank that starts anew has its view again before it reads anything of the project."""
    return command[:-1] == processes.engine_command("rank")
