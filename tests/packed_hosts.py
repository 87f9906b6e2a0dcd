"""The world of two_hosts.py with packed jobs. The real queue runs in each allocation, and each supervisor is a process.

Slurm may preempt an allocation at any step, with or without time to save, and an allocation may run into its limit.
"""

import dataclasses
import types

import two_hosts

from orchestrate.backends.slurm import nodes, stops
from orchestrate.backends.slurm.packing import submit
from orchestrate.backends.slurm.packing.pool_queue import PoolQueue
from orchestrate.backends.slurm.pool import Pool
from orchestrate.runs import files, ledger, status
from orchestrate.runs.records import State, Stop, Verdict
from orchestrate.runs.settings import Settings

PACKED = Settings(pack=2, array_parallelism=3)


def install(patch):
    def executor(_, job, slots, __):
        return types.SimpleNamespace(submit_calls=lambda _: two_hosts.world.sbatch_allocation(job.pool, slots))

    two_hosts.install(patch)
    patch.setattr(submit, "_executor", executor)
    patch.setattr(nodes, "lost_in", lambda _: None)
    patch.setattr(stops, "describe", lambda _: ({}, None))
    patch.setattr(stops, "requeue", lambda id: two_hosts.world.requeued.add(id))
    patch.setattr(PoolQueue, "_in_child", lambda _, started: two_hosts.world.become_supervisor(started.job))


class Table:
    """The children of one allocation's queue."""

    def __init__(self, world, id):
        self.world = world
        self.id = id
        self.children = []
        self.codes = {}

    def fork(self, main, _):
        self.world.forking = self
        main()
        return self.children[-1].pid

    def reap(self):
        ended = [child for child in self.children if child in self.world.dead]
        self.children = [child for child in self.children if child not in ended]
        return {child.pid: self.codes.get(child, -9) for child in ended}

    def send(self, pid, signum):
        self.world.warned.add(pid)

    def end_descendants(self, spare):
        pass


class World(two_hosts.World):
    def __init__(self, folder, seed):
        super().__init__(folder, seed)
        self.tables = {}
        self.pools = {}
        self.requeued = set()
        self.warned = set()
        self.time = 0

    def now(self):
        return self.time

    def sleep(self, seconds):
        self.time += seconds

    def backend(self):
        return two_hosts.BACKENDS["slurm"]() if self.rng.random() < 0.85 else super().backend()

    def planned(self, *args, **options):
        planned = super().planned(*args, **options)
        return dataclasses.replace(planned, job=dataclasses.replace(planned.job, settings=PACKED))

    def take_a_step(self):
        """Allocations need many steps, so they get more of them than commands do."""
        idle = [process for process in self.tasks if process not in self.acting]
        if idle and self.rng.random() < 0.7:
            return self.act(process := self.rng.choice(idle), self.tasks[process])
        return super().take_a_step()

    def kill(self, process):
        super().kill(process)
        for child in self.tables.pop(process).children if process in self.tables else ():
            self.kill(child)

    def sbatch_allocation(self, pool, slots):
        if not self.is_calm and self.rng.random() < 0.2:
            raise two_hosts.FailedJobError("QOSMaxSubmitJobPerUserLimit")
        self.pools[id := str(len(self.slurm))] = pool
        self.enqueue(id, slots)
        return [id]

    def enqueue(self, id, slots):
        me = self.spawn()
        queue = []
        self.slurm[id] = "PENDING"
        self.allocations[id] = me

        def step():
            self.time += 700 if not self.is_calm and self.rng.random() < 0.1 else 11
            if not queue:
                self.slurm[id], self.tables[me], pool = "RUNNING", Table(self, id), Pool(self.run, self.pools[id])
                pool.enrol(id, slots)
                queue.append(PoolQueue(pool, id, slots, self.tables[me], clock=self))
            elif not self.is_calm and self.rng.random() < 0.1:
                self.requeued.add(id)  # Its node is lost.
            if id not in self.requeued:
                queue[0].step(set())
            if id in self.requeued:
                self.requeued.remove(id)
                self.kill(me)
                self.enqueue(id, slots)
            elif queue[0].is_over:
                self.kill(me)
                self.slurm[id] = "COMPLETED"

        self.tasks[me] = step

    def become_supervisor(self, job):
        table = self.forking
        me = self.spawn()

        def step():
            try:
                if me not in self.running:
                    self.begin(job, f"{table.id}-{job.number}", table.id)
                elif me.pid in self.warned:
                    evicted = Verdict(State.STOPPED, stop=Stop.EVICT, again=True)
                    files.write(self.running[me].verdict_record, evicted)
                    self.running.pop(me)
                else:
                    self.finish()
            except ledger.Superseded:
                pass
            if me not in self.running:
                table.codes[me] = 0
                self.kill(me)

        table.children.append(me)
        self.tasks[me] = step

    def let_all_end(self):
        """No job may be left waiting in a pool whose allocations have all ended of their own accord."""
        super().let_all_end()
        broken = {pool for id, pool in self.pools.items() if self.slurm[id] == "FAILED"}
        with self.checking():
            for found in status.read_all(self.run).values():
                is_placed = found.job.pool not in (None, *broken) and not found.job.owner
                assert found.verdict or not is_placed or self.run.is_cancelled(found.job), "a job was left in its pool"
