"""The real attempt, in this process: its guards are scripts on real sockets, and its clock and children are ours."""

import os
import signal
import socket

import pretend
import pytest

from orchestrate.job.messages import Collective, Link, ProgressReport, Sample
from orchestrate.job.supervisor.allocation import Allocation
from orchestrate.job.supervisor.attempt import RunningAttempt
from orchestrate.job.supervisor.children import ProcessTable
from orchestrate.runs import files, hints, ledger
from orchestrate.runs.records import Exit, Outcome, State
from orchestrate.util import environment

STORE = 99
FIRST_GUARD = 100
TICK_S = 0.125
AT_WORK = Sample(where="train.py:1", joined=True)
WAITS = Sample(where="train.py:2", joined=True, collective=Collective("all_reduce", 7), entered={"": 7})
SLEEPS = Sample(where="train.py:3", joined=True, entered={"": 6})


class Guard:
    """It reports what its rank is `doing`, and ends that at a stop or an abort unless it is deaf."""

    def __init__(self, machine, rank):
        self.machine = machine
        self.rank = rank
        self.doing = AT_WORK
        self.is_deaf = False
        self.link = None
        self.request = 0

    def connect(self, host, port, token):
        self.link = Link(socket.create_connection((host, int(port))))
        self.link.send(token=token, rank=self.rank, host="host")
        self.machine.clock.play(self.live())

    def live(self):
        while not self.link.is_closed:
            for message in [] if self.is_deaf else self.link.receive():
                self.obey(message["instruction"])
            self.link.send(progress=ProgressReport(self.doing is AT_WORK, self.doing is AT_WORK))
            yield TICK_S

    def obey(self, instruction):
        if instruction["abort"] or instruction["stop"]:
            self.end(-signal.SIGKILL, killed=True, signalled=bool(instruction["stop"]))
        elif instruction["request"] > self.request:
            self.request = instruction["request"]
            self.link.send(sample=Sample(**vars(self.doing) | {"request": self.request}))
            self.machine.after_a_sample()

    def end(self, code=0, error=None, **facts):
        now = self.machine.clock.time
        self.link.send(outcome=Outcome(now, error) if code >= 0 else None, exit=Exit(now, code, **facts))
        self.link.is_closed = True
        self.machine.ended[FIRST_GUARD + self.rank] = 0


class Machine(Allocation, ProcessTable):
    """All that surrounds one attempt of a job with two ranks."""

    job_id = "1"
    has_distant_console = False
    sends_warnings = False

    def __init__(self, folder, **settings):
        self.clock = pretend.ScriptedClock()
        self.run = pretend.new_run(folder)
        (self.job,) = pretend.submit(self.run, pretend.job(0, ranks=2, **settings))
        self.folder = self.run.attempt(0, 0)
        self.guards = [Guard(self, rank) for rank in range(2)]
        self.ended = {}
        self.terminated = []
        self.signals = set()
        self.after_a_sample = lambda: None

    def play(self):
        self.attempt = RunningAttempt(self.run, self.job, self.folder, self, self, [], self, self.clock)
        verdict = self.attempt.run()
        for guard in self.guards:
            guard.link.socket.close()
        return verdict

    def start(self, folder, in_child, variables):
        for guard in self.guards:
            guard.connect(*variables[environment.SUPERVISOR].split())
        return {FIRST_GUARD + rank: [rank] for rank in range(2)}

    def wait(self, timeout, *fds):
        self.clock.sleep(min(timeout, TICK_S))
        received = self.signals
        self.signals = set()
        return received, []

    def start_store(self, listener):
        return STORE

    def reap(self):
        ended = self.ended
        self.ended = {}
        return ended

    def terminate(self, pid):
        self.terminated.append(pid)

    def unfreeze(self, pids):
        pass

    def kill_all(self, spare):
        pass

    def hang(self):
        self.guards[0].doing = WAITS
        self.guards[1].doing = SLEEPS

    def release(self):
        self.guards[0].doing = self.guards[1].doing = AT_WORK

    def finish(self):
        self.guards[0].end()
        self.guards[1].end()

    @property
    def notes(self):
        return self.folder.notes.read_text() if self.folder.notes.exists() else ""


def test_a_stall_is_reported_once_after_a_minute_and_ended_at_its_limit(tmp_path):
    machine = Machine(tmp_path, stall_kill_s=100)
    machine.clock.at(5, machine.hang)
    machine.clock.at(63, lambda: machine.notes and pytest.fail("it was reported early"))
    failure = machine.play().failure
    assert (failure.rank, failure.kind) == (1, "hang")
    assert "train.py:3" in failure.message
    assert machine.notes.count("no progress for 60 s") == 1
    assert 105 < machine.clock.time < 120


def test_a_rank_that_is_released_during_the_last_diagnosis_is_not_ended(tmp_path):
    """So it goes when a stalled file system comes back: the guard answers before it has seen its rank work again."""
    machine = Machine(tmp_path, stall_report_s=0, stall_kill_s=3)
    machine.after_a_sample = lambda: machine.clock.at(machine.clock.time + 0.5, machine.release)
    machine.hang()
    machine.clock.at(20, machine.finish)
    assert machine.play().state is State.COMPLETED
    assert machine.guards[1].request == 1


def test_time_in_which_the_whole_job_was_suspended_is_no_stall(tmp_path):
    machine = Machine(tmp_path, stall_report_s=8, stall_kill_s=8)
    machine.hang()
    machine.clock.at(2, lambda: setattr(machine.clock, "time", 1000))
    machine.clock.at(1003, machine.finish)
    assert machine.play().state is State.COMPLETED
    assert "no progress" not in machine.notes


def test_the_stores_death_is_named(tmp_path):
    machine = Machine(tmp_path)
    machine.clock.at(3, lambda: machine.ended.update({STORE: -signal.SIGKILL}))
    assert machine.play().failure.message == "the process that serves its ranks' TCPStore was killed by SIGKILL"


@pytest.mark.parametrize(("delay", "blamed"), [(0.5, 1), (5, 0)])
def test_a_lost_connection_waits_a_moment_for_its_cause(tmp_path, delay, blamed):
    machine = Machine(tmp_path)
    machine.clock.at(3, lambda: machine.guards[0].end(1, "RuntimeError: gloo: Connection closed by peer"))
    machine.clock.at(3 + delay, lambda: machine.guards[1].end(1, "ValueError: bad batch"))
    assert machine.play().failure.rank == blamed
    assert machine.clock.time < 5


@pytest.mark.parametrize("is_impatient", [False, True])
def test_a_guard_that_does_not_answer_a_stop_is_ended_after_the_grace_or_at_a_second_ctrl_c(tmp_path, is_impatient):
    machine = Machine(tmp_path)
    machine.guards[1].is_deaf = True
    machine.clock.at(1, lambda: machine.signals.add(signal.SIGINT))
    if is_impatient:
        machine.clock.at(2, lambda: machine.signals.add(signal.SIGQUIT))
    assert machine.play().state is State.CANCELLED
    assert machine.terminated == [FIRST_GUARD + 1]
    assert machine.clock.time == pytest.approx(5 if is_impatient else 64, abs=1)


def test_a_cancel_that_found_the_job_still_pending_is_heeded(tmp_path):
    machine = Machine(tmp_path)
    machine.clock.at(1, lambda: ledger.ask_to_stop(machine.run, machine.job))
    assert machine.play().note == "it was cancelled"
    assert machine.clock.time < 12


def test_a_long_job_keeps_its_record_fresh_warns_of_ranks_that_never_meet_and_ends_at_its_limit(tmp_path):
    machine = Machine(tmp_path)
    machine.time_limit_s = 200
    machine.clock.at(185, lambda: os.utime(machine.folder.record, (0, 0)))
    assert machine.play().failure.kind == "timeout"
    assert 200 <= machine.clock.time < 202
    assert machine.notes.count(hints.NEVER_JOINED) == 1
    assert machine.folder.record.stat().st_mtime > 0


@pytest.mark.parametrize("says_why", [False, True])
def test_a_guard_that_is_slow_to_end_its_rank_does_not_take_the_blame_for_a_hang(tmp_path, says_why):
    machine = Machine(tmp_path, stall_kill_s=10)
    slow = machine.guards[0]

    def end_late(*args, end=slow.end, **facts):
        machine.clock.at(machine.clock.time + 1, lambda: slow.link.send(is_using_files=says_why))
        slow.link.is_closed = True
        machine.clock.at(machine.clock.time + 20, lambda: end(*args, **facts))

    slow.end = end_late
    machine.hang()
    verdict = machine.play()
    assert (verdict.failure.rank, verdict.failure.kind, verdict.blames_host) == (1, "hang", False)
    assert machine.terminated == ([] if says_why else [FIRST_GUARD])


@pytest.mark.parametrize(("ends_at", "state"), [(2.9, State.STOPPED), (10, State.COMPLETED)])
def test_a_rank_in_doubt_has_obeyed_only_if_the_scheduler_was_ending_the_job_by_then(tmp_path, ends_at, state):
    machine = Machine(tmp_path)
    machine.is_being_ended = lambda: machine.clock.time >= ends_at
    machine.clock.at(3, lambda: machine.guards[0].end(is_in_doubt=True))
    machine.clock.at(20, machine.guards[1].end)
    assert machine.play().state is state
    assert machine.attempt.has_obeyed_scheduler == (state is State.STOPPED)


def test_an_outcome_that_a_rank_of_another_run_has_written_is_ignored(tmp_path):
    machine = Machine(tmp_path)
    stray = Outcome(1, "ValueError: of the old run", job_key="0.5/0")
    machine.clock.at(1, lambda: files.write(machine.folder.of_rank(0, "outcome"), stray))
    machine.clock.at(5, machine.finish)
    assert machine.play().state is State.COMPLETED
