"""How the supervisor of a local job starts its guards."""

import os
import socket
from dataclasses import dataclass

from orchestrate import processes
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job
from orchestrate.task import guard, supervisor
from orchestrate.task.attempt import Site


@dataclass(frozen=True)
class LocalRun:
    """What is submitted to the queue, which calls it in a process of its own."""

    run: str
    number: int

    def __call__(self, fork: bool = False) -> None:
        run = RunFolder(self.run)
        job = run.job(self.number)
        supervisor.supervise(run, job, _LocalSite(run, job, fork))


class _LocalSite(Site):
    def __init__(self, run: RunFolder, job: Job, fork: bool) -> None:
        self._run, self._job, self._fork = run, job, fork
        self.job_id = str(os.getpid())
        self.time_limit_s = minutes * 60 if (minutes := job.settings["timeout_min"]) else None

    def start(self, folder: AttemptFolder, listener: socket.socket) -> dict[int, list[int]]:
        def start_guard(rank: int) -> int:
            listener.close()
            os.setsid()  # a program that signals its process group reaches only itself and its guard
            arguments = (str(self._run.path), self._job.number, folder.number, rank)
            if not self._fork:
                processes.become(processes.engine_command("guard", *arguments), {**os.environ, **self._job.env})
            return guard.main(*arguments)

        ranks = range(self._job.size.ranks)
        return {processes.fork(lambda r=rank: start_guard(r), guard.ORPHANED): [rank] for rank in ranks}  # type: ignore[misc]
