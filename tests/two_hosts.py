"""Two hosts, their processes and a scheduler, all within this process, around the real ledger and the real commands.

Before each read or write of the run folder, the process that is acting may be killed, or may pause while others act.
Only the starting of processes and Slurm's commands are stand-ins.
"""

import contextlib
import dataclasses
import itertools
import os
import random
import types
from pathlib import Path

from submitit.core.utils import FailedJobError

from orchestrate.backends import control, protocol
from orchestrate.backends.local.backend import LocalBackend
from orchestrate.backends.slurm import arrays, ends, scheduler
from orchestrate.backends.slurm import backend as slurm
from orchestrate.console.screen import Screen
from orchestrate.driver.steps import Feeding
from orchestrate.job.supervisor import supervisor
from orchestrate.launch import claim, drivers, own_copy, resume, submit
from orchestrate.launch.compose import Inheritance, Planned
from orchestrate.launch.request import ResumeRequest
from orchestrate.runs import files, find, heartbeats, identity, ledger, locks, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Identity, Job, Program, Search, Size, State, Verdict
from orchestrate.runs.settings import Settings
from orchestrate.studies.growing import Growth
from orchestrate.studies.search.loop import SearchLoop
from orchestrate.util.errors import Refused
from orchestrate.util.system import ProcessId

HOSTS = ("a", "b")
SIZE = Size(1, 1, 0)
POINTS = 4
TRIALS = 3
BACKENDS = {"local": LocalBackend, "slurm": slurm.SlurmBackend}
READS = ("listing", "read_bytes")
WRITES = ("write_bytes", "create", "create_folder")
MOST_ACCESSES = 50_000  # A seed takes up to 7,000. So a hang shows as a count, however busy the machine is.
world = None


class Killed(BaseException):
    """The process has died. Its `finally` blocks run, but can touch no file."""


class Asleep(BaseException):
    """The process waits for something that only another can do."""


def install(patch):
    """Route the package's view of processes, time and Slurm to the current `world`."""

    def watched(name, function):
        def call(path, *args, **options):
            world.before_file_access()
            result = function(path, *args, **options)
            if name in WRITES and result is not False:
                world.after_write(Path(path))
            return result

        return call

    def sleep(_):
        raise Asleep

    for name in READS + WRITES:
        patch.setattr(files, name, watched(name, getattr(files, name)))
    patch.setattr(locks, "_take_away", watched("", locks._take_away))
    patch.setattr(heartbeats, "beat", lambda *_, **__: types.SimpleNamespace(join=lambda: None))
    patch.setattr(heartbeats, "remove", watched("", heartbeats.remove))
    patch.setattr(own_copy, "make", lambda _: Path())
    patch.setattr(drivers, "start", lambda *_: world.driver_of_command())
    patch.setattr(ProcessId, "own", lambda: world.acting[-1])
    patch.setattr(ProcessId, "of", lambda pid: world.processes[pid])
    patch.setattr(ProcessId, "alive", lambda p: p not in world.dead if p.host == world.acting[-1].host else None)
    patch.setattr(ledger, "time", types.SimpleNamespace(time=ledger.time.time, sleep=sleep))
    patch.setattr(ends, "LATE_RECORD_S", 0)
    patch.setattr(find, "remember", lambda _: None)
    patch.setattr(claim, "_git_state", lambda: (None, None))
    patch.setattr(claim, "atexit", types.SimpleNamespace(register=lambda _: None))
    patch.setattr(resume, "_changes", lambda _: {})
    patch.setattr(Screen, "say", lambda *_, **__: None)
    for kind in BACKENDS.values():
        patch.setattr(kind, "size", lambda *_: (SIZE, None))
        patch.setattr(kind, "check", lambda *_: None)
    patch.setattr(LocalBackend, "own", lambda _, __, jobs, ___: world.new_queue(jobs))
    patch.setattr(LocalBackend, "submit", lambda _, __, jobs, ___: world.send_to_queue(jobs))
    patch.setattr(scheduler, "states", lambda ids, _: {id: scheduler.Entry(world.slurm[id]) for id in ids})
    patch.setattr(scheduler, "cancel", lambda ids, *_: world.scancel(ids))
    patch.setattr(scheduler, "cluster_name", lambda: None)
    patch.setattr(scheduler, "max_array_size", lambda _: 2)
    patch.setattr(arrays, "executor_for", lambda *_: types.SimpleNamespace(submit_calls=world.sbatch))


class World:
    def __init__(self, folder, seed):
        global world
        world = self
        self.rng = random.Random(seed)
        self.run = RunFolder(folder)
        self.processes = []
        self.dead = set()
        self.acting = []
        self.tasks = {}  # Each process that lives on has a function for its next step.
        self.slurm = {}
        self.allocations = {}
        self.accesses = 0
        self.drivers = {}  # Each command's driver.
        self.running = {}  # Each process that runs a job has its attempt's folder.
        self.stands_for = {}  # An owner that is acting has its job, and a command its lock.
        self.promised = {}
        self.completed = []
        self.trials = itertools.count(100)
        self.is_calm = False
        self.is_checking = False

    # The processes.

    def spawn(self, host=None):
        host = host or self.rng.choice(HOSTS)
        self.processes.append(ProcessId(host, host, len(self.processes), 0))
        return self.processes[-1]

    def act(self, process, action, lives_on=False):
        self.acting.append(process)
        try:
            with contextlib.suppress(Killed, Asleep, Refused, ledger.Superseded):
                return action()
        finally:
            self.acting.pop()
            self.stands_for.pop(process, None)
            if not (lives_on or process in self.tasks):
                self.kill(process)

    def kill(self, process):
        self.dead.add(process)
        self.tasks.pop(process, None)
        if folder := self.running.pop(process, None):
            os.utime(folder.record, (0, 0))
        for id, holder in self.allocations.items():
            if holder == process and self.slurm[id] != "CANCELLED":
                self.slurm[id] = "FAILED"

    def before_file_access(self):
        self.accesses += 1
        assert self.accesses < MOST_ACCESSES, "a process never stops polling"
        if self.is_checking:
            return
        if not self.is_calm and self.rng.random() < 0.003:
            self.kill(self.acting[-1])
        elif not self.is_calm and len(self.acting) < 3 and self.rng.random() < 0.015:
            for _ in range(self.rng.randint(1, 4)):
                self.take_a_step()
        if self.acting[-1] in self.dead:
            raise Killed

    def take_a_step(self):
        idle = [process for process in self.tasks if process not in self.acting]
        if idle and self.rng.random() < 0.5:
            process = self.rng.choice(idle)
            return self.kill(process) if self.rng.random() < 0.08 else self.act(process, self.tasks[process])
        commands = [self.launch, self.cancel, self.cancel, self.resume, self.resume, self.into, self.into, self.search]
        return self.act(self.spawn(), self.rng.choice([*commands, self.look, self.fall_silent]))

    def fall_silent(self):
        for holder in [*self.run.locks.glob("*/*/holder.json"), *self.run.heartbeats.glob("[!.]*")]:
            os.utime(holder, (0, 0))

    # The commands.

    def backend(self):
        return BACKENDS[self.rng.choice(list(BACKENDS))]()

    def planned(self, number, point, backend, trial=None):
        job = Job(number, [f"x={point}"], str(number), backend.name, SIZE, Settings(), trial=trial)
        return Planned(job, b"", Identity({"x": point}, {}, "", []), [])

    def submit(self, lock, backend, planned):
        for each in planned:
            lock.write(self.run.job_identity(each.job.number), each.identity)
        jobs = submit.submit(submit.Batch(self.run, backend, [each.job for each in planned], True), lock).jobs
        for job in jobs:
            assert self.promised.setdefault(job.number, job.overrides) == job.overrides, "two points share a number"
        return jobs

    def launch(self):
        with claim.claim(self.run.path, "run", is_timestamped=False) as lock:
            if not self.run.job_numbers():
                self.stands_for[self.acting[-1]] = lock
                self.run.launch(0).path.mkdir(exist_ok=True)
                lock.write(self.run.launch(0).record, Program("function", "", [], ".", []))
                backend = self.backend()
                self.submit(lock, backend, [self.planned(point, point, backend) for point in range(2)])

    def into(self):
        self.run.require_jobs()
        with claim.join(self.run) as lock:
            self.stands_for[self.acting[-1]], backend = lock, self.backend()
            statuses = control.reconcile(self.run)
            del self.stands_for[self.acting[-1]]
            growth = Growth(self.run, statuses, backend.runs_on_this_machine)
            planned = []
            for point in self.rng.sample(range(POINTS), 2):
                if (number := growth.number_for(self.planned(0, point, backend).identity, Inheritance())) is not None:
                    planned.append(self.planned(number, point, backend))
            if planned := growth.without_those_begun(growth.fitted(planned)):
                self.stands_for[self.acting[-1]] = lock
                self.submit(lock, backend, planned)

    def resume(self):
        resume.resume(ResumeRequest(str(self.run.path), self.backend().name, detach=True))

    def cancel(self):
        numbers = self.run.job_numbers()
        control.cancel(self.run, control.survey(self.run, self.rng.choice([numbers, numbers[-1:], numbers[:1]])))

    def look(self):
        self.stands_for[self.acting[-1]] = "nothing"
        control.survey(self.run)
        control.may_grow(self.run)

    def search(self):
        self.run.require_jobs()
        backend = self.backend()
        search = Search("x", True, TRIALS, "none", 0, [])
        with claim.join(self.run) as lock:
            sweep = claim.lock_sweep(lock)
            lock.write(self.run.search_record, search)

        def start(lock):
            self.stands_for[self.acting[-1]], trial = lock, next(self.trials)
            return self.submit(lock, backend, [self.planned(len(self.run.job_numbers()), trial, backend, trial)])[0]

        def one_round():
            self.stands_for.pop(self.acting[-1], None)
            found = control.reconcile(self.run, [job.number for job in loop.jobs])
            verdicts = {each.job.number: each.verdict for each in found if each.verdict}
            loop.each_round(types.SimpleNamespace(verdicts=verdicts, add=lambda _: None), Screen(), lambda: False)

        trials = types.SimpleNamespace(any_has_value=True, should_prune=lambda *_: False, finish=lambda *_: None)
        loop = SearchLoop(sweep, search, trials, 2, start)
        self.tasks[self.acting[-1]] = one_round
        one_round()

    # The backends.

    def new_queue(self, jobs):
        queue = self.spawn(self.acting[-1].host)
        self.tasks[queue] = lambda launcher=self.acting[-1]: launcher in self.dead and self.kill(queue)
        return [dataclasses.replace(job, owner=queue) for job in jobs]

    def send_to_queue(self, jobs):
        queue = jobs[0].owner
        waiting = list(jobs)

        def step():
            if queue in self.running:
                return self.finish()
            if not waiting:
                return self.kill(queue)
            self.stands_for[queue] = job = waiting.pop(0)
            if self.run.is_cancelled(job):
                return ledger.end_own(self.run, job, status.CANCELLED)
            if self.rng.random() < 0.1 and not self.is_calm:
                return ledger.end_own(self.run, job, status.lost(self.run, "its supervisor was killed"))
            return self.begin(job, str(queue.pid))

        if queue not in self.dead:
            self.tasks[queue] = step
        return protocol.Submission(jobs)

    def driver_of_command(self):
        command = self.acting[-1]
        if command not in self.drivers:
            me = self.spawn(command.host)
            feeding = Feeding(self.run, Path())

            def step():
                self.stands_for[me] = "its jobs"
                if not feeding.advance() and command in self.dead:
                    heartbeats.remove(self.run, me)
                    self.kill(me)

            heartbeats.add(self.run, heartbeats.Heartbeat(me, is_driver=True))
            self.tasks[me] = step
            self.drivers[command] = types.SimpleNamespace(id=me, catch_up=lambda: None)
        return self.drivers[command]

    def sbatch(self, calls):
        if not self.is_calm and self.rng.random() < 0.4:
            raise FailedJobError("QOSMaxSubmitJobPerUserLimit")
        ids = [str(len(self.slurm) + index) for index in range(len(calls))]
        for id, call in zip(ids, calls, strict=True):
            self.slurm[id], self.allocations[id] = "PENDING", self.spawn()
            self.tasks[self.allocations[id]] = lambda id=id, call=call: self.in_allocation(id, call)
        return ids

    def scancel(self, ids):
        for id in ids:
            if self.slurm[id] == "PENDING":
                self.slurm[id] = "CANCELLED"
                self.kill(self.allocations[id])

    def in_allocation(self, id, call):
        me = self.acting[-1]
        self.slurm[id] = "RUNNING"
        try:
            if me in self.running:
                if self.finish().again:
                    self.slurm[id] = "PENDING"
                return
            self.begin(supervisor.job_for_allocation(self.run, call.number, call.first_attempt, id), id)
        finally:
            if me not in self.running and self.slurm[id] == "RUNNING":
                self.kill(me)

    def begin(self, job, id, handle=None):
        me = self.acting[-1]
        self.stands_for[me] = job
        folder = ledger.next_attempt(self.run, job, self.run.attempts_of(job), id)
        ledger.begin(folder, ledger.Attempt(0, id, job.dir, me, 1, "", 0, handle), has_growth=False)
        if self.run.is_cancelled(job):
            return files.write(folder.verdict_record, status.CANCELLED)
        assert all(other.job != job.number for other in self.running.values()), f"job {job.number} runs twice at once"
        assert job.number not in self.completed, f"job {job.number} runs again, though it has completed"
        self.running[me] = folder
        return None

    def finish(self):
        me = self.acting[-1]
        verdict = Verdict(State.COMPLETED)
        if not self.is_calm and self.rng.random() < 0.6:
            verdict = Verdict(State.FAILED, again=me in self.allocations.values() and self.rng.random() < 0.5)
        files.write(self.running[me].verdict_record, verdict)
        folder = self.running.pop(me)
        self.completed += [folder.job] * (verdict.state is State.COMPLETED)
        return verdict

    # What must hold.

    @contextlib.contextmanager
    def checking(self):
        self.is_checking = True
        yield
        self.is_checking = False

    def after_write(self, path):
        role = self.stands_for.get(self.acting[-1])
        assert role != "nothing", f"reading has written {path}"
        with self.checking():
            if isinstance(role, Job):
                assert not ledger.is_superseded(self.run, role), f"a superseded owner has written {path}"
            if (isinstance(role, locks.Lock) and path.name.endswith(".identity")) or path == self.run.record:
                holders = [files.read(ProcessId, each) for each in self.run.locks.glob("turn/*/holder.json")]
                assert holders == [self.acting[-1]], f"{path} was written without the lock"
            for folder in self.running.values():
                is_ending = folder == self.running.get(self.acting[-1])
                assert is_ending or not folder.verdict(), f"{path} has ended a job that runs"

    def let_all_end(self):
        for _ in range(5000):
            if not self.tasks:
                return
            self.act(process := self.rng.choice(list(self.tasks)), self.tasks[process])
        raise AssertionError("a process waits for ever")

    def settle(self):
        """Let all processes end, resume the run as its user would, and check that every job has completed once."""
        self.is_calm = True
        for process, task in list(self.tasks.items()):
            if task.__name__ == "one_round":
                self.kill(process)
        self.let_all_end()
        self.fall_silent()
        self.act(self.spawn("a"), lambda: control.reconcile(self.run))
        self.act(self.spawn("b"), self.resume)
        self.let_all_end()
        with self.checking():
            jobs = list(self.run.jobs())
            assert self.promised.items() <= {job.number: job.overrides for job in jobs}.items(), "a job is lost"
            assert sorted(self.completed) == [job.number for job in jobs], "a job has not completed"
            assert all(each.state is State.COMPLETED for each in status.read_all(self.run).values())
            points = [f"x={identity.recorded(self.run, job).config['x']}" for job in jobs]
            assert points == [job.overrides[0] for job in jobs]
            assert len(set(points)) == len(points)
            assert sum(job.trial is not None for job in jobs) <= TRIALS
