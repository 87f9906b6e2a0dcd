"""Runs in the supervisor: starts a job's services in order, hears from their guards, and ends them after the ranks."""

import ipaddress
import math
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

from orchestrate.job.messages import SHIELDED, Link, ServiceFailure
from orchestrate.job.supervisor.allocation import Allocation
from orchestrate.job.supervisor.service_blame import ServiceEnd
from orchestrate.runs import files, services
from orchestrate.runs.addresses import Addresses
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, ServiceState, ServiceStatus
from orchestrate.util.clock import Clock

_LOOPBACK = "127.0.0.1"
_ANSWER_S = 6  # A guard may need five of these for a process that cannot be killed.
_EXAMINATION_S = 12
_STOP_SPREAD_S = 0.3  # A scheduler's signal may end a service this long before it reaches us.
_LAST_WORK_S = 3  # A rank may tell a service to exit, and then has this long to finish.


@dataclass
class _Member(ServiceEnd):
    """One copy of a service, with what the supervisor needs to talk to its guard."""

    task: int | None = None  # Our child that stands for its guard, until that is reaped.
    link: Link | None = None
    peer: str = ""  # The guard has called from this IP address.
    port: int = 0
    activity: str = "idle"
    reported_at: float = math.inf
    is_gone: bool = False  # Its guard has ended or was lost.


class Services:
    """For a job without services, each method does nothing."""

    def __init__(self, job: Job, folder: AttemptFolder, clock: Clock) -> None:
        self._job = job
        self._folder = folder
        self._clock = clock
        self._members = [_Member(copy, ServiceStatus(copy.name, copy.label)) for copy in services.copies(job)]
        self._own_address = _LOOPBACK if job.size.all_nodes == 1 else None  # As the other nodes reach this one.
        self._recorded: list[ServiceStatus] = []
        self._abort_at: float | None = None
        self._is_ending = False

    def start(self, run: RunFolder, allocation: Allocation, in_child: Callable[[], None]) -> None:
        """Start the guards. Each waits for its turn."""
        if not self._members:
            return
        is_shielded = "shield" not in (self._job.settings.patches_off or ()) and allocation.signals_every_process()
        for index, member in enumerate(self._members):
            arguments = [str(run.path), str(self._job.number), str(self._folder.number), str(index)]
            if is_shielded:
                arguments.append(SHIELDED)
            member.task = allocation.start_service(self._job, member.copy.own_node, arguments, in_child)
        self._record()

    @property
    def tasks(self) -> list[int]:
        return [member.task for member in self._members if member.task]

    @property
    def are_ready(self) -> bool:
        return all(member.status.state is ServiceState.READY for member in self._members)

    @property
    def is_one_starting(self) -> bool:
        return any(member.status.state is ServiceState.STARTING for member in self._members)

    @property
    def must_end_job(self) -> bool:
        return self._abort_at is not None and self._clock.now() >= self._abort_at

    @property
    def ends(self) -> Sequence[ServiceEnd]:
        return self._members

    def activities(self, names: Collection[str]) -> dict[str, str]:
        """Return whether each copy of those services is working, idle, suspended or silent."""
        overdue = self._clock.now() - _ANSWER_S - self._job.settings.progress_interval_s
        asked = [member for member in self._members if member.copy.name in names]
        return {each.copy.label: each.activity if each.reported_at > overdue else "silent" for each in asked}

    def why_waiting(self) -> str:
        """Say what the ranks wait for, while the services are not ready."""
        for member in self._members:
            if member.link is None:
                return f"the process that monitors service {member.copy.label} has not started"
        starting = [member.copy.label for member in self._members if member.status.state is ServiceState.STARTING]
        if starting:
            return f"the ranks have not started, as service {', '.join(starting)} is not ready yet"
        return "the services wait for the job's other nodes, whose processes have not started"

    # What the guards say

    def owns(self, link: Link) -> bool:
        return any(member.link is link for member in self._members)

    def has_news(self, message: dict[str, Any]) -> bool:
        """Return whether a message may let a service or the ranks start, or must end a wait."""
        return bool(self._members and message.keys() & {"token", "is_ready", "failure", "is_listening"})

    def note_call(self, link: Link, have_ranks_called: bool) -> None:
        """A guard's call shows the address at which its node reaches this one. A host's own name may not give that."""
        if self._own_address or not self._members:
            return
        ours = link.socket.getsockname()[0]
        is_last = have_ranks_called and all(member.link for member in self._members)  # The nodes may be one host.
        if is_last or not (ipaddress.ip_address(ours).is_loopback or ours == link.peer):
            self._own_address = ours

    def greet(self, link: Link, message: dict[str, Any]) -> None:
        member = self._members[message["service"]]
        member.link = link
        member.peer = link.peer
        member.port = message["port"]
        member.status = replace(member.status, host=message["host"])

    def note(self, link: Link, message: dict[str, Any]) -> None:
        member = next(member for member in self._members if member.link is link)
        if "pid" in message:
            member.status = replace(member.status, pid=message["pid"], gpus=message["gpus"])
        if "why_not_ready" in message:
            waits = f"job {self._job.number} still waits for service {member.copy.label}"
            files.append(self._folder.notes, f"{waits}. {message['why_not_ready']}")
        if "is_ready" in message:
            member.status = replace(member.status, state=ServiceState.READY)
        if "activity" in message:
            member.activity = message["activity"]
            member.reported_at = self._clock.now()
        if "failure" in message:
            self._fail(member, files.decode(ServiceFailure, message["failure"]))
        if "is_listening" in message:
            member.is_listening = message["is_listening"]
        if "has_ended" in message:
            member.warnings = message["warnings"]
            member.is_gone = True
            link.is_closed = True

    def drop(self, link: Link) -> None:
        for member in self._members:
            if member.link is link:
                self._lose(member, "was lost: its node or the process that monitored it died")

    def note_ended_tasks(self, pids: Collection[int]) -> None:
        """A guard that has called may outlive its wrapper. Its link shows its end."""
        for member in self._members:
            if member.task in pids:
                member.task = None
                if member.link is None:
                    self._lose(member, "never started: the process that was to start it ended first")

    def _lose(self, member: _Member, what: str) -> None:
        if not (member.is_gone or self._is_ending):
            self._fail(member, ServiceFailure(time.time(), what, is_lost=True))
        member.is_gone = True

    def _fail(self, member: _Member, failure: ServiceFailure) -> None:
        if member.failure:
            return
        has_served = self.are_ready
        member.failure = failure
        member.status = replace(member.status, state=ServiceState.FAILED)
        if self._abort_at is None:
            self._abort_at = self._clock.now() + (_LAST_WORK_S if has_served and failure.code == 0 else _STOP_SPREAD_S)

    # Their start and their end

    def advance(self, may_start: bool) -> Addresses | None:
        """Start the next service if its turn has come. Return the addresses once all are ready."""
        if not (self._members and self._own_address and all(member.link for member in self._members)):
            return None
        addresses: Addresses = {}
        for member in self._members:
            host = self._own_address if member.copy.own_node is None else member.peer
            member.status = replace(member.status, address=f"{host}:{member.port}")
            addresses.setdefault(member.copy.name, []).append(f"{host}:{member.port}")
        unready = [member for member in self._members if member.status.state is not ServiceState.READY]
        for member in unready:
            is_due = member.copy.name == unready[0].copy.name and may_start and self._abort_at is None
            if is_due and member.link and member.status.state is ServiceState.PENDING:
                member.status = replace(member.status, state=ServiceState.STARTING)
                member.link.send(start=addresses)
        self._record()
        return None if unready else addresses

    def examine(self, is_suspected: bool, wait: Callable[[], None]) -> None:
        """A rank has failed, perhaps for a service that has yet to finish dying. Have each one watched for a moment."""
        asked = [member for member in self._members if member.status.state is ServiceState.READY]
        for member in asked:
            assert member.link
            member.link.send(is_suspected=is_suspected)
        self._wait_for(
            lambda: all(each.is_listening is not None or each.failure for each in asked), _EXAMINATION_S, wait
        )

    def end(self, grace_s: float, wait: Callable[[], None], is_hurried: Callable[[], bool]) -> None:
        """End the last first, as it may need the earlier ones. They have `grace_s` together."""
        self._is_ending = True
        deadline = self._clock.now() + grace_s
        for name in reversed(self._job.settings.services):
            copies = [member for member in self._members if member.copy.name == name and member.link]
            if not is_hurried():
                self._end_copies(copies, max(0, deadline - self._clock.now()), wait, is_hurried)
            self._end_copies(copies, 0, wait, is_hurried=lambda: False)
        self._wait_for(lambda: not any(each.task and each.link for each in self._members), _ANSWER_S, wait)
        for member in self._members:
            if member.status.state.live:
                member.status = replace(member.status, state=ServiceState.STOPPED)
        self._record()

    def _end_copies(
        self, copies: list[_Member], grace_s: float, wait: Callable[[], None], is_hurried: Callable[[], bool]
    ) -> None:
        for member in copies:
            if member.link and not member.is_gone:
                member.link.send(end_s=grace_s)
        self._wait_for(lambda: all(each.is_gone for each in copies) or is_hurried(), grace_s or _ANSWER_S, wait)

    def _wait_for(self, condition: Callable[[], bool], seconds: float, wait: Callable[[], None]) -> None:
        deadline = self._clock.now() + seconds
        while not condition() and self._clock.now() < deadline:
            wait()

    def _record(self) -> None:
        statuses = [member.status for member in self._members]
        if statuses != self._recorded:
            self._recorded = statuses
            services.record(self._folder, statuses)
