"""Runs in the supervisor of a local job, and starts its guards."""

import functools
import os
from collections.abc import Callable, Mapping

from orchestrate.job.guard import guard
from orchestrate.job.patches import submitit_hooks
from orchestrate.job.supervisor.allocation import Allocation, guard_command
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import processes


class LocalAllocation(Allocation):
    has_distant_console = starts_ranks_cold = sends_warnings = False
    starts_guards_itself = True

    def __init__(self, run: RunFolder, job: Job) -> None:
        self._run, self._job = run, job
        self.job_id = str(os.getpid())
        if job.settings.timeout_min:
            self.time_limit_s = job.settings.timeout_min * 60

    def start(
        self, folder: AttemptFolder, in_child: Callable[[], None], variables: Mapping[str, str]
    ) -> dict[int, list[int]]:
        starters = [functools.partial(self._start_guard, folder, in_child, r) for r in range(self._job.size.ranks)]
        return {processes.fork(start, guard.ORPHANED): [rank] for rank, start in enumerate(starters)}

    def _start_guard(self, folder: AttemptFolder, in_child: Callable[[], None], rank: int) -> int:
        in_child()
        os.setsid()  # A program that signals its process group then reaches only itself and its guard.
        os.environ.update(submitit_hooks.local_variables(self.job_id, self._job.size.ranks, rank))
        return self._become_guard(str(self._run.path), str(self._job.number), str(folder.number), str(rank))

    def _become_guard(self, *arguments: str) -> int:
        if self._job.settings.wrapper:  # Without a wrapper, `python` is a key for the cluster only.
            processes.become(guard_command(self._job.settings, *arguments), {**os.environ, **self._job.env})
        return guard.main(*arguments)
