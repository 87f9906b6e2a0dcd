"""Runs in the guard: passes stops and warnings on to the rank, once, and tells whether its program has obeyed one."""

import contextlib
import os
import signal
import time

import psutil

from orchestrate.job.guard import descendants
from orchestrate.job.guard.rank_watch import RankWatch
from orchestrate.job.rank import probe
from orchestrate.runs.records import Outcome, Stop
from orchestrate.util import processes, procfs, system

SPREAD_S = 0.3  # Slurm signals a task's processes one after another.
_SAME_WARNING_S = 3  # One `scancel --full` reaches us directly, through srun and through the supervisor.
_FROM_SCHEDULERS = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)
_LATEST_S = 5  # A signal that reaches the guard later than this after the program's end has not caused that.


class _Canary:
    """Without cgroups Slurm signals every process of a task, and else only the guard. This process shows which.

    It is spawned, as a fork would copy the page tables of all that is preloaded. Its input ends when the guard does.
    """

    def __init__(self) -> None:
        reader, self._writer = os.pipe()
        as_input = [(os.POSIX_SPAWN_DUP2, reader, 0)]
        self.pid = os.posix_spawnp("cat", ["cat"], {}, file_actions=as_input, setsigmask=signal.valid_signals())
        os.close(reader)

    def close(self) -> None:
        processes.send(self.pid, signal.SIGKILL)
        processes.wait_for(self.pid)
        os.close(self._writer)


class Signaller:
    """A Python rank gets the signals alone. An executable is mostly a shell, so what it has started gets them too."""

    def __init__(self, pid: int, watch: RankWatch, is_scheduled: bool, is_executable: bool, reaction_s: float) -> None:
        self._pid = pid
        self._watch = watch
        self._is_executable = is_executable
        self._reaction_s = reaction_s
        self._canary = _Canary() if is_scheduled else None
        self._warned_at: dict[int, float] = {}
        self._unheard: set[int] = set()  # Warnings that came before the program listened.
        self._ever_handled: list[int] = []  # Signals for which a Python rank has had handlers.
        self._reacts_until = 0.0
        self._has_stopped = False
        self.savers: set[int] = set()  # Processes that had a handler for the stop.

    def stop(self, reason: Stop) -> None:
        self._has_stopped = True
        self._unheard.clear()
        if reason is Stop.TIMEOUT and time.time() < self._reacts_until:  # The program is saving already.
            return
        natural = {Stop.INTERRUPT: signal.SIGINT, Stop.TIMEOUT: signal.SIGUSR2}.get(reason)
        signals = {}
        for pid, handled in self._addressees().items():
            signals[pid] = natural if natural and natural in handled else signal.SIGTERM
            if signals[pid] in handled and _is_python(pid):
                self.savers.add(pid)
        if not self._was_delivered(signal.SIGTERM):
            for pid, signum in signals.items():
                processes.send(pid, signum)
                processes.send(pid, signal.SIGCONT)

    def warn(self, signum: int) -> bool:
        """Return whether the program listens. If it then ends within `reaction_s`, it has not finished its work."""
        if time.time() < self._warned_at.get(signum, 0) + _SAME_WARNING_S:
            return False
        self._warned_at[signum] = time.time()
        addressees = self._addressees()
        was_delivered = self._was_delivered(signum)
        if was_delivered and signum in self._ever_handled:  # The handler may have run already, and removed itself.
            addressees[self._pid].append(signum)
        return self._pass_on(signum, addressees, was_delivered)

    @property
    def has_unheard_warnings(self) -> bool:
        return bool(self._unheard)

    def repeat_unheard(self) -> bool:
        """Pass each early warning on if the program listens by now, and return whether it does."""
        self._unheard = {each for each in self._unheard if time.time() < self._warned_at[each] + self._reaction_s}
        heard = [self._pass_on(signum, self._addressees(), was_delivered=False) for signum in sorted(self._unheard)]
        return any(heard)

    def _pass_on(self, signum: int, addressees: dict[int, list[int]], was_delivered: bool) -> bool:
        """A program that knows only SIGTERM gets the time-limit warning as that."""
        listens = False
        for pid, handled in addressees.items():
            may_save = pid == self._pid or _is_python(pid)  # A tool such as `sort` catches SIGTERM only to clean up.
            if signum in handled:
                listens = True
                if not was_delivered:
                    processes.send(pid, signum)
            elif signum == signal.SIGUSR2 and signal.SIGTERM in handled and may_save:
                listens = True
                processes.send(pid, signal.SIGTERM)
        if listens:
            self._reacts_until = time.time() + self._reaction_s
            self._unheard.discard(signum)
        else:
            self._unheard.add(signum)
        return listens

    def was_signalled(self, ended: float) -> bool:
        """Return whether a program that ended at that time may have been cut short by its own handler."""
        return self._has_stopped or ended < self._reacts_until

    def close(self) -> None:
        if self._canary:
            self._canary.close()
            self._canary = None

    def _addressees(self) -> dict[int, list[int]]:
        """Return each process that a stop is meant for, with the signals that it handles."""
        if not self._is_executable:
            answer = self._watch.ask(probe.QUICK)
            if answer:
                self._ever_handled = answer["has_handled"]
            return {self._pid: list(answer["handles"]) if answer else _caught_by(self._pid)}
        # A Python program ends its own forked workers, and may need them until it has saved.
        canary = self._canary and self._canary.pid
        own = [each.pid for each in descendants.of_the_program() if each.pid != canary and not _is_worker(each)]
        return {pid: _caught_by(pid) for pid in own}

    def _was_delivered(self, signum: int) -> bool:
        if self._canary is None:
            return False
        time.sleep(SPREAD_S)
        if not procfs.has_pending_signal(self._canary.pid, signum):
            return False
        self.close()
        self._canary = _Canary()
        return True


def _caught_by(pid: int) -> list[int]:
    """Ask the kernel. SIGINT is left out, because every Python and every shell catches that."""
    return [signum for signum in (signal.SIGTERM, *system.WARNINGS) if procfs.catches(pid, signum)]


def _is_python(pid: int) -> bool:
    with contextlib.suppress(psutil.Error):
        return os.path.basename(psutil.Process(pid).exe()).startswith("python")
    return False


def _is_worker(process: psutil.Process) -> bool:
    return _is_python(process.pid) and descendants.is_fork_of_parent(process)


class LateSignals:
    """Tells whether a program that seems to have finished may have obeyed a scheduler's signal instead.

    Without cgroups, Slurm signals a task's processes one after another, and a rank before its guard. A handler that
    saves and exits can be done before the guard hears anything, and so can a program whose child the signal has ended.
    """

    def __init__(self, is_scheduled: bool) -> None:
        """Without a scheduler, each signal comes through the guard, and none is ever late."""
        self._is_scheduled = is_scheduled
        self._heard: list[tuple[float, int]] = []

    def note(self, received: set[int]) -> None:
        self._heard += [(time.time(), signum) for signum in received.intersection(_FROM_SCHEDULERS)]

    def handled(self, code: int, outcome: Outcome | None) -> set[int]:
        """Return the signals for which the program may have had a handler."""
        if not self._may_have_obeyed(code, outcome):
            return set()
        return set(outcome.handled if outcome else _FROM_SCHEDULERS)

    def explain_end(self, code: int, outcome: Outcome | None, ended: float) -> bool:
        """Return whether a signal that could have ended the program has reached the guard just after that."""
        late = {signum for heard, signum in self._heard if ended <= heard < ended + _LATEST_S}
        return self._may_have_obeyed(code, outcome) and bool(late & {signal.SIGTERM, *self.handled(code, outcome)})

    def may_yet_come(self, code: int, outcome: Outcome | None, ended: float) -> bool:
        """Return whether the supervisor must ask the scheduler if it is ending the job."""
        return self._may_have_obeyed(code, outcome) and time.time() < ended + _LATEST_S

    def _may_have_obeyed(self, code: int, outcome: Outcome | None) -> bool:
        """A program that has heard of the stop through `should_stop()` says itself whether it has finished."""
        return self._is_scheduled and code >= 0 and not (outcome and outcome.asks_to_stop)
