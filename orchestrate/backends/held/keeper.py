"""The keeper of one node: holds a program's imports, and forks each job's supervisor or node server from them."""

import contextlib
import os
import signal
import time
from pathlib import Path

from orchestrate.backends import failure_limit, preload
from orchestrate.backends.held import keeper_start, node_server
from orchestrate.backends.held.allocation import HeldAllocation
from orchestrate.backends.held.messages import Part, Setting
from orchestrate.backends.held.reuse import Imports
from orchestrate.backends.local import leases
from orchestrate.backends.local.queue import lost_supervisor
from orchestrate.backends.protocol import WarmStart
from orchestrate.backends.slurm.packing.pool_queue import TRUE_OF_EACH_JOB, unnamed_gpus
from orchestrate.job.supervisor import supervisor
from orchestrate.runs import files, ledger
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import environment, gpus, processes, system
from orchestrate.util.channels import Channel, Message
from orchestrate.util.errors import Refused

_SILENCE_S = 60


def main(id: str, run: str, number: str, first_attempt: str) -> int:
    setting = keeper_start.own_setting(run, [int(number), int(first_attempt)])
    system.installed_package()  # A later launch's jobs need this, when the first one's folder may be gone.
    preload.preload(_wanted(setting))
    for fd in (keeper_start.READER, keeper_start.WRITER):
        os.set_inheritable(fd, False)
    _Keeper(int(id), setting).serve()
    return 0


def _wanted(setting: Setting) -> WarmStart | None:
    run = RunFolder(setting.run)
    job = run.submitted(*setting.job)
    return None if job.settings.python else WarmStart.of(run, job)


class _Keeper:
    def __init__(self, id: int, setting: Setting) -> None:
        self._queue = Channel(keeper_start.READER, keeper_start.WRITER)
        self._imports = Imports(setting)
        self._settings = {id: setting}
        self._children: dict[int, int] = {}  # Each part's key has its process.
        self._supervised: dict[int, tuple[RunFolder, Job]] = {}  # The keys are those of the parts.

    def serve(self) -> None:
        signals = processes.Signals(signal.SIGTERM, signal.SIGINT, *system.WARNINGS)
        freeze_watch = processes.FreezeWatch()
        system.adopt_orphans()
        is_leaving = False
        heard_at = time.monotonic()
        self._queue.send(ready=True)
        while self._children or not is_leaving:
            received, _ = signals.wait(1, *([] if self._queue.is_closed else [self._queue.reader]))
            for message in self._queue.receive():
                heard_at = time.monotonic()
                self._obey(message, is_leaving)
            if not is_leaving and (self._queue.is_closed or signal.SIGTERM in received):
                is_leaving = True
                received.add(signal.SIGTERM)
            for signum in received - {signal.SIGCHLD}:  # With cgroups, Slurm has signalled only us.
                for pid in self._children.values():
                    processes.send(pid, signum)
            self._reap()
            if not self._children and time.monotonic() > heard_at + _SILENCE_S:
                return  # If our srun was killed with the queue, our input never ends.
            freeze_watch.check(self._children.values())

    def _obey(self, message: Message, is_leaving: bool) -> None:
        if "offer" in message:
            setting = files.decode(Setting, message["setting"])
            serves = not is_leaving and self._serves(setting)
            if serves:
                self._settings[message["offer"]] = setting
            self._queue.send(offer=message["offer"], serves=serves)
        elif "forget" in message:
            self._settings.pop(message["forget"], None)
        elif "start" in message and not is_leaving:
            part = files.decode(Part, message["start"])
            try:
                self._start(part)
            except (OSError, Refused) as problem:
                self._queue.send(key=part.key, problem=str(problem))
        elif "signal" in message and (pid := self._children.get(message["key"])):
            processes.send(pid, message["signal"])
            processes.send(pid, signal.SIGCONT)

    def _serves(self, setting: Setting) -> bool:
        try:
            return self._imports.serve(setting, _wanted(setting))
        except (OSError, Refused):  # The launch's own keeper will meet the same error, and report it.
            return False

    def _start(self, part: Part) -> None:
        """No `with` may enclose the fork, as a rank passes through these frames."""
        setting = self._settings[part.setting]
        run = RunFolder(setting.run)
        job = run.submitted(*part.job)
        lease = _lease(job, part, setting)
        if lease is None:
            self._queue.send(key=part.key, is_busy=True)
            return
        ids = [gpu.id for gpu in lease.gpus] if part.gpus else []
        if part.peers is None:
            server = node_server.NodeServer(job)

            def serve_guards() -> int:
                self._enter(setting, ids)
                return server.serve()

            self._children[part.key] = processes.fork(serve_guards)
            self._queue.send(key=part.key, peer=server.peer)
            server.close()
        else:
            slurm_id = os.environ["SLURM_JOB_ID"]
            job_id = f"{slurm_id}-{os.environ['SLURM_STEP_ID']}-{part.key}"
            peers = part.peers

            def supervise() -> None:
                self._enter(setting, ids)
                supervisor.supervise(run, job, HeldAllocation(run, job, slurm_id, job_id, peers))

            self._children[part.key] = processes.fork(supervise, signal.SIGTERM)
            self._supervised[part.key] = run, job
        lease.close()

    def _enter(self, setting: Setting, gpu_ids: list[str]) -> None:
        """Runs in the child. Neighbours would take the allocation's variables for their own, so those are left out."""
        self._queue.close()
        env = environment.without_stale(setting.env)
        env |= {name: value for name, value in setting.env.items() if name in TRUE_OF_EACH_JOB}
        gpus.show_only(env, gpu_ids)
        os.environ.clear()
        os.environ.update(env)
        os.umask(setting.umask)
        processes.switch_to_copy(Path(setting.package))
        for fd in (1, 2):
            system.redirect(fd, RunFolder(setting.run).queue_log)

    def _reap(self) -> None:
        ended = processes.reap()
        for key, pid in list(self._children.items()):
            if pid not in ended:
                continue
            del self._children[key]
            processes.end_descendants(spare=self._children.values())
            if key in self._supervised:  # This does nothing to a job that has its verdict.
                run, job = self._supervised.pop(key)
                with contextlib.suppress(OSError, Refused):
                    ledger.end_own(run, job, lost_supervisor(run, ended[pid]))
                failure_limit.enforce(run, job)
            self._queue.send(key=key, has_ended=True)


def _lease(job: Job, part: Part, setting: Setting) -> leases.Lease | None:
    """Return None if the GPUs are in use. The queue knows nothing of a job that `-l` has started on this node."""
    if named := gpus.named(job.env):  # The job's `env_set` will replace whatever GPUs we give it.
        lease = leases.acquire_named(named, part.sharers)
        return None if lease.leased else lease
    if not part.gpus:
        return leases.Lease()
    offered = gpus.named(setting.env)
    if offered is not None and len(offered) < part.gpus:
        raise Refused(f"it needs {part.gpus} GPU(s), and {gpus.variable(setting.env)} has {len(offered)} on its node")
    if offered is None and (problem := unnamed_gpus(part.gpus_on_node)):
        raise Refused(problem)
    lease = leases.acquire_idle_first(part.gpus, part.sharers)
    return lease if len(lease.gpus) == part.gpus else None
