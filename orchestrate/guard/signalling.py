"""Runs in the guard: passes stops and warnings on to the rank, once, whether or not the scheduler has done so."""

import os
import signal
import time

from orchestrate.guard.rank_watch import RankWatch
from orchestrate.rank import probe
from orchestrate.runs.records import Stop
from orchestrate.util import processes, system

WARNINGS = (signal.SIGUSR1, signal.SIGUSR2)  # These ask a program to save. One that does not listen runs on.
_SPREAD_S = 0.3  # Slurm signals a task's processes one after another.
_SAME_WARNING_S = 3  # One `scancel --full` reaches us directly, through srun and through the supervisor.


class Signaller:
    def __init__(self, pid: int, watch: RankWatch, is_remote: bool) -> None:
        self._pid, self._watch = pid, watch
        self._canary = self._start_canary() if is_remote else None
        self._warned_at: dict[int, float] = {}
        self._reacts_until = 0.0
        self._has_stopped = False

    def stop(self, reason: Stop) -> None:
        self._has_stopped = True
        if reason is Stop.TIMEOUT and time.time() < self._reacts_until:  # It is saving already.
            return
        natural = {Stop.INTERRUPT: signal.SIGINT, Stop.TIMEOUT: signal.SIGUSR2}.get(reason)
        if not self._was_delivered(signal.SIGTERM):
            processes.send(self._pid, natural if natural and natural in self._handled() else signal.SIGTERM)
            processes.send(self._pid, signal.SIGCONT)

    def warn(self, signum: int, reaction_s: float) -> bool:
        """Return whether the program listens. If it then ends within `reaction_s`, it has not finished its work."""
        if time.time() < self._warned_at.get(signum, 0) + _SAME_WARNING_S:
            return False
        self._warned_at[signum] = time.time()
        handled = self._handled()
        listens = signum in handled or (signum == signal.SIGUSR2 and signal.SIGTERM in handled)
        if listens:
            self._reacts_until = time.time() + reaction_s
        if self._was_delivered(signum):
            return listens
        if system.catches(self._pid, signum):
            processes.send(self._pid, signum)
        elif listens:
            processes.send(self._pid, signal.SIGTERM)
        return listens

    def was_signalled(self, ended: float) -> bool:
        """Return whether a program that ended at that time may have been cut short by its own handler."""
        return self._has_stopped or ended < self._reacts_until

    def wait_for_spread(self, code: int) -> None:
        if -code in (signal.SIGTERM, signal.SIGINT):
            time.sleep(_SPREAD_S)

    def _handled(self) -> list[int]:
        """Return the signals that the program handles. If it is no Python or does not answer, ask the kernel."""
        answer = self._watch.ask(probe.QUICK)
        if answer:
            return list(answer["handles"])
        return [signum for signum in (signal.SIGTERM, *WARNINGS) if system.catches(self._pid, signum)]

    def _was_delivered(self, signum: int) -> bool:
        if self._canary is None:
            return False
        time.sleep(_SPREAD_S)
        if not system.has_pending_signal(self._canary, signum):
            return False
        processes.send(self._canary, signal.SIGKILL)
        self._canary = self._start_canary()
        return True

    def _start_canary(self) -> int:
        """Without cgroups Slurm signals every process of a task, and else only the guard. This one shows which."""
        return processes.fork(lambda: os.execvp("sleep", ["sleep", "infinity"]))
