"""Runs in the supervisor: its links to the guards, and what each of them has said."""

import contextlib
import hmac
import os
import resource
import selectors
import socket
import time
from dataclasses import replace
from typing import Any

from orchestrate.job.messages import Collective, Instruction, Link, ProgressReport, Sample
from orchestrate.job.supervisor.services import Services
from orchestrate.runs import files
from orchestrate.runs.records import Attempt, Exit, Job, Outcome, Placement, Profile, Stop
from orchestrate.runs.verdicts import RankEnd
from orchestrate.util import environment
from orchestrate.util.clock import Clock

_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 15, socket.TCP_KEEPCNT: 18}  # Five minutes in all.


class Guards:
    def __init__(self, job: Job, attempt: Attempt, services: Services, clock: Clock) -> None:
        self.services = services  # Their guards call at the same port.
        self.ends = [RankEnd(rank) for rank in range(job.size.ranks)]
        self.instruction = Instruction(secret=os.urandom(16).hex())
        self.samples: dict[int, Sample] = {}
        self.stop: Stop | None = None  # A guard was signalled for this reason.
        self.profiles: dict[int, Profile] = {}
        self.reports: dict[int, ProgressReport] = {}  # Each rank's latest.
        self.checks: list[tuple[int, str]] = []  # The reports of the ranks' training checks that have yet to be read.
        self.advances = 0
        self.signs_of_work = 0
        self.reacts_until = 0.0  # Some rank has a handler for the warning that it got.
        self.grown: set[str] = set()  # The logs that have grown since the console was last notified.
        self.unready = set(range(job.size.ranks))  # Guards that have yet to connect, or wait for the file system.
        self.attempt = attempt
        self._job = job
        self._clock = clock
        self._ranks: dict[Link, int] = {}
        self._token = os.urandom(16).hex()
        interface = "127.0.0.1" if job.size.all_nodes == 1 else ""
        self._listener = socket.create_server((interface, 0), backlog=4096)
        self._listener.setblocking(False)
        self.variables = {environment.SUPERVISOR: f"{attempt.address} {self._listener.getsockname()[1]} {self._token}"}
        self._selector = selectors.EpollSelector()
        self._selector.register(self._listener, selectors.EVENT_READ)

    @property
    def have_started(self) -> bool:
        """Return whether the ranks have been let go. Those of a job with services wait until all are ready."""
        return not self._job.settings.services or self.instruction.services is not None

    def fileno(self) -> int:
        """Return a descriptor that is readable when `listen` has something to do."""
        return self._selector.fileno()

    def allow_many(self) -> None:
        """Call this once the guards have started, so that they keep the user's own limit on open files."""
        _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        if len(self.ends) > 256:
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))

    def close(self) -> None:
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()

    def instruct(self, **changes: Any) -> None:
        self.instruction = replace(self.instruction, **changes)
        for link in self._ranks:
            link.send(instruction=self.instruction)

    def warn(self, signum: int) -> None:
        for link in self._ranks:
            link.send(warning=signum)

    def last_wait(self, rank: int) -> Collective | None:
        """Return where a rank stood at its last report. One that a timeout has killed can no longer say."""
        report = self.reports.get(rank)
        return report.collective if report else None

    def live(self) -> set[int]:
        """Return the ranks that have neither ended nor failed."""
        return {end.rank for end in self.ends if end.exit is None and not end.failed}

    def unfinished(self) -> list[RankEnd]:
        """Return the ranks whose guards have neither sent their last record nor been lost."""
        return [end for end in self.ends if not (end.exit or end.lost)]

    def is_one_exiting(self) -> bool:
        """Return whether a rank is past its program's end, or its guard has said that it waits for the file system."""
        return any(end.outcome or (end.placement and end.rank in self.unready) for end in self.unfinished())

    def ask(self, profile_s: float = 0) -> int:
        """Ask each guard for a sample, or for a profile over that many seconds. Return the request's number."""
        self.instruct(request=self.instruction.request + 1, profile_s=profile_s)
        return self.instruction.request

    def update(self, rank: int, **news: Any) -> None:
        self.ends[rank] = replace(self.ends[rank], **news)

    def listen(self) -> bool:
        """Take in all that has arrived. Return whether any of it needs a decision at once."""
        is_urgent = False
        while ready := self._selector.select(0):
            for key, _ in ready:
                if key.data is None:
                    self._accept()
                    continue
                for message in key.data.receive():
                    self._note(key.data, message)
                    is_urgent |= "stop" in message or "outcome" in message or self.services.has_news(message)
                if key.data.is_closed:
                    self._drop(key.data)
                    is_urgent = True
        return is_urgent

    def _accept(self) -> None:
        try:
            connection, _ = self._listener.accept()
        except (BlockingIOError, ConnectionError):
            return
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEP_ALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)
        self._selector.register(connection, selectors.EVENT_READ, Link(connection))

    def _note(self, link: Link, message: dict[str, Any]) -> None:
        if self.services.owns(link):
            self.grown.update(message.get("grown", ()))
            self.services.note(link, message)
            return
        if link not in self._ranks:
            self._greet(link, message)
            return
        rank = self._ranks[link]
        for name, kind in (("placement", Placement), ("outcome", Outcome), ("exit", Exit)):
            if message.get(name):
                self.update(rank, **{name: files.decode(kind, message[name])})
        if message.get("is_using_files"):
            self.unready.add(rank)
        else:
            self.unready.discard(rank)
        if "sample" in message:
            self.samples[rank] = files.decode(Sample, message["sample"])
        if "check" in message:
            self.checks.append((rank, message["check"]))
        if "stop" in message:
            self.stop = self.stop or Stop(message["stop"])
        if "is_reacting" in message:
            self.reacts_until = self._clock.now() + self._job.settings.reaction_s
        if "profile" in message:
            self.profiles[rank] = files.decode(Profile, message["profile"])
        if "progress" in message and not self.ends[rank].failed:
            report = files.decode(ProgressReport, message["progress"])
            self.reports[rank] = report
            self.advances += report.has_advanced
            self.signs_of_work += report.has_worked
        self.grown.update(message.get("grown", ()))
        link.is_closed |= "exit" in message

    def _greet(self, link: Link, message: dict[str, Any]) -> None:
        """Anyone on the network can connect, but only our guards know the token."""
        if link.is_closed or not hmac.compare_digest(ascii(message.get("token")), ascii(self._token)):
            link.is_closed = True
            return
        if "service" in message:
            self.services.greet(link, message)
        else:
            self._ranks[link] = message["rank"]
            self.update(message["rank"], placement=Placement(message["host"], [], 0))
        self.services.note_call(link, have_ranks_called=len(self._ranks) == len(self.ends))
        link.send(job=self._job, attempt=self.attempt, instruction=self.instruction)

    def _drop(self, link: Link) -> None:
        self._selector.unregister(link.socket)
        with contextlib.suppress(OSError):
            link.socket.shutdown(socket.SHUT_RDWR)  # The store may hold a copy of the descriptor.
        link.socket.close()
        self.services.drop(link)
        rank = self._ranks.pop(link, None)
        if rank is not None:
            self.lose([rank])

    def lose(self, ranks: list[int]) -> None:
        """Note that these guards were found gone at one moment. Without an exit record, a rank was lost."""
        now = time.time()
        for rank in ranks:
            self.unready.discard(rank)
            if self.ends[rank].exit is None and not self.ends[rank].lost:
                self.update(rank, lost=now)
