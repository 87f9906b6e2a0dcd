"""The backend for an allocation that exists already, as the command sees it."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from orchestrate.backends.held import granted, placing
from orchestrate.backends.held.granted import Granted
from orchestrate.backends.held.messages import Group, Order
from orchestrate.backends.held.tunnel import Tunnel
from orchestrate.backends.protocol import Backend, Sizing, Submission, WarmStart
from orchestrate.backends.slurm import ends, scheduler
from orchestrate.runs import heartbeats, ledger, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Failure, Job, Size, State, Verdict
from orchestrate.runs.settings import Settings
from orchestrate.runs.status import JobStatus
from orchestrate.util import system
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId
from orchestrate.util.words import duration, numbered

if TYPE_CHECKING:
    from orchestrate.backends.submitit_job import QueuedJob


class HeldBackend(Backend):
    name = "held"
    longest_pause_s = 10

    def __init__(self, allocation: str = "", is_local: bool = False) -> None:
        """`allocation` is the word after `--in`. With `is_local` the user has typed `-l`, inside that allocation."""
        self._allocation = allocation
        self._is_local = is_local
        self._tunnel: Tunnel | None = None

    @functools.cached_property
    def granted(self) -> Granted:
        return granted.named(self._allocation)

    def why_gone(self, job: Job | None = None) -> str | None:
        """With a job, an allocation that has no time left for it is as good as gone."""
        try:
            if self.granted and job:
                self._require_time(job)
        except Refused as refusal:
            return str(refusal)
        return None

    @property
    def tunnel(self) -> Tunnel:
        """A search gets a new one if its last has been lost."""
        if not (self._tunnel and self._tunnel.is_open):
            self._tunnel = Tunnel(self.granted)
        return self._tunnel

    def as_typed(self) -> tuple[str, str | None]:
        return ("local", None) if self._is_local else ("slurm", self._allocation)

    def prepare(self, likely: WarmStart | None) -> None:
        """srun takes a moment, which passes while Hydra composes."""
        self._tunnel = self.tunnel

    def size(self, settings: Settings, sizing: Sizing) -> tuple[Size, str | None]:
        return placing.fit(settings, self.granted, sizing, may_shrink=self._is_local)

    def why_no_gpu(self) -> str:
        return f"Slurm job {self.granted.id} has none"

    def preview(self, run: RunFolder, jobs: list[Job]) -> list[str]:
        self._require_fit(jobs)
        return [f"They would run in {self._description()}."]

    def check(self, run: RunFolder, jobs: list[Job]) -> None:
        self._require_fit(jobs)
        self.tunnel.queue()

    def _require_fit(self, jobs: list[Job]) -> None:
        for job in jobs:
            placing.require_room(job, self.granted)
            if job.settings.srun_args and not self._is_local:
                raise Refused(
                    "in an allocation that exists already, ranks are not started by srun, so hydra.launcher.srun_args "
                    "would be lost. Set it to null, or use hydra.launcher.wrapper."
                )
            self._require_time(job)

    def _require_time(self, job: Job) -> None:
        left_s = self.granted.seconds_left
        if left_s is not None and left_s <= placing.needs_of(job, self.granted, False).warning_s:
            raise Refused(
                f"Slurm job {self.granted.id} reaches its time limit in {duration(max(0, left_s))}, so a job would be "
                "interrupted as soon as it starts. `hold` gets a new allocation."
            )

    def slots(self, job: Job) -> int:
        return placing.at_once(placing.needs_of(job, self.granted, False), self.granted.nodes)

    def own(self, run: RunFolder, jobs: list[Job], package: Path) -> list[Job]:
        """The command is the owner until the queue has said that it has the jobs."""
        me = ProcessId.own()
        here = scheduler.cluster_name()
        id = self.granted.id
        return [replace(job, owner=me, pool=None, allocation=id, cluster=here, user=os.getuid()) for job in jobs]

    def submit(self, run: RunFolder, jobs: list[Job], package: Path) -> Submission:
        from orchestrate.backends.submitit_job import QueuedJob  # Importing submitit would slow `status` down.

        groups: dict[str, Group] = {}
        for job in jobs:
            needs = placing.needs_of(job, self.granted, runs_setup=not self._is_local)
            groups.setdefault(repr(needs), Group(needs, [])).jobs.append([job.number, job.first_attempt])
        env = scheduler.clean_environment()
        tunnel = self.tunnel
        queue = tunnel.queue()
        tunnel.ask(
            order=Order(
                str(run.path),
                str(package),
                sys.executable,
                os.getcwd(),
                system.umask(),
                system.soft_limits(),
                env,
                [*groups.values()],
            )
        )
        jobs = [replace(job, owner=queue) for job in jobs]
        ledger.note_handle(run, jobs)
        note = f"{numbered('job', [job.number for job in jobs])} sent to {self._description()}"
        return _Sent(jobs, note, [QueuedJob(run.path, str(job.number)) for job in jobs], tunnel)

    def _description(self) -> str:
        found = self.granted
        left = "" if found.seconds_left is None else f", and {duration(found.seconds_left)} left"
        return f"Slurm job {found.id}, which has {found}{left}"

    def state(self, run: RunFolder, live: Sequence[JobStatus]) -> list[JobStatus]:
        entries: dict[str, scheduler.Entry] = {}
        with contextlib.suppress(scheduler.Unreachable):  # The heartbeats show an end too, only later.
            ids = {each.job.allocation for each in live if each.job.allocation}
            entries = scheduler.states(sorted(ids), scheduler.Place(user=live[0].job.user))
        if any(entry.ended for entry in entries.values()) and live[0].job.cluster != scheduler.cluster_name():
            entries = {}  # On this cluster, those ids are other jobs.
        is_alive = functools.cache(functools.partial(heartbeats.is_alive, run))
        found = []
        for each in live:
            entry = entries.get(str(each.job.allocation), scheduler.Entry())
            found.append(_checked(run, each, entry, bool(each.job.owner and is_alive(each.job.owner))))
        if any(each.verdict for each in found):
            time.sleep(ends.LATE_RECORD_S)
        return found

    def command_on(self, found: JobStatus, node: str) -> list[str]:
        return scheduler.command_on(str(found.job.allocation), node)

    def cancel(self, run: RunFolder, live: Sequence[JobStatus]) -> None:
        """The allocation stays. Each job finds the request in the run folder."""


def _checked(run: RunFolder, found: JobStatus, entry: scheduler.Entry, owner_lives: bool) -> JobStatus:
    name = f"Slurm job {found.job.allocation}"
    if not found.is_running:
        if owner_lives and not entry.ended:
            return found
        what = name if entry.ended else "the process that was to start it"
        return status.ended(found, Verdict(State.CANCELLED, note=f"{what} ended before it started. `resume` starts it"))
    if entry.state == "NODE_FAIL":
        failure = Failure(None, "scheduler", f"{name} ended as NODE_FAIL")
        return status.ended(
            found, Verdict(State.FAILED, 0, failure, "A node went down. `resume` starts the job again.")
        )
    if entry.ended:
        return status.ended(found, Verdict(State.STOPPED, note=f"its allocation, {name}, ended as {entry.state}"))
    assert found.attempt
    if owner_lives or heartbeats.is_beating(found.attempt.supervisor, found.attempts[-1].record):
        return found
    if not entry.state and found.attempt.supervisor.alive() is None:
        return status.unseen(found, f"{name} cannot be seen from here")
    return status.ended(found, status.lost(run, f"it left no record: its processes in {name} were killed"))


class _Sent(Submission):
    ends_with_command = True

    def __init__(self, jobs: list[Job], note: str, handles: "list[QueuedJob]", tunnel: Tunnel) -> None:
        super().__init__(jobs, note, handles)
        self._tunnel = tunnel

    def signal(self, signum: int) -> None:
        self._tunnel.send(stop=signum)

    def detach(self) -> None:
        self._tunnel.ask(detach=True)
