"""The guard of one copy of a service: starts it when the supervisor says so, reports on it, and clears up after it."""

import contextlib
import dataclasses
import math
import os
import signal
import time
from typing import Any

import psutil

from orchestrate.job.guard import descendants, guard, rank_environment, rank_start
from orchestrate.job.guard.project.server import ProjectWatch
from orchestrate.job.guard.service import ports, process, variables
from orchestrate.job.guard.service.log import ServiceLog
from orchestrate.job.guard.service.process import Command, Death, ServiceProcess
from orchestrate.job.messages import OWN_NODE, SHIELDED, Link, ServiceFailure
from orchestrate.runs import addresses, files, services
from orchestrate.runs.addresses import Addresses
from orchestrate.runs.folder import JOB_ID, RunFolder
from orchestrate.runs.records import Attempt, Job
from orchestrate.runs.service_settings import KEY
from orchestrate.util import environment, processes, system
from orchestrate.util.errors import Refused

# A stop is for the ranks. The supervisor ends the services after those.
_UNHEEDED = (signal.SIGTERM, signal.SIGINT, *system.WARNINGS)
_SLOW_START_S = 30
# After a rank's failure, a service is watched for this long to see whether it is dying.
_UNSUSPECTED_S = 0.1
_SUSPECTED_S = 2
_CLOSING_S = 10  # The service is suspected, and has closed its port.
_CHANGED = "did not run what was launched: {}"


def main(run_path: str, job_number: str, attempt_number: str, index: str, *options: str) -> int:
    """`index` is the copy's place among those of all the job's services."""
    system.adopt_orphans()
    if OWN_NODE not in options:
        return _guard(RunFolder(run_path), int(attempt_number), int(index), options)
    # Without cgroups, nothing else on this node would clear up after a guard that is killed.
    signal.pthread_sigmask(signal.SIG_BLOCK, _UNHEEDED)
    child = processes.fork(
        lambda: _guard(RunFolder(run_path), int(attempt_number), int(index), options), system.ORPHANED
    )
    status = os.waitpid(child, 0)[1]
    processes.end_descendants()
    processes.remove_leftovers(child)
    return int(status != 0)


def _guard(run: RunFolder, attempt_number: int, index: int, options: tuple[str, ...]) -> int:
    system.name_process("service guard")  # A forked process has its parent's command line.
    signals = processes.Signals(system.ORPHANED, *_UNHEEDED)
    system.adopt_orphans()
    claim = ports.Claim()
    call = guard.call_supervisor("a service", OWN_NODE in options, service=index, port=claim.port)
    if call is None:
        return 1
    job = files.decode(Job, call.messages[0]["job"])
    attempt = files.decode(Attempt, call.messages[0]["attempt"])
    secret = call.messages[0]["instruction"]["secret"]
    spec = _Spec(run, job, attempt, attempt_number, services.copies(job)[index], SHIELDED in options, secret)
    _Guard(spec, call.link, signals).run(call.messages[1:])
    return 0


@dataclasses.dataclass(frozen=True)
class _Spec:
    run: RunFolder
    job: Job
    attempt: Attempt
    attempt_number: int
    copy: services.Copy
    is_shielded: bool
    secret: str


class _Guard:
    def __init__(self, spec: _Spec, link: Link, signals: processes.Signals) -> None:
        self._spec = spec
        self._link = link
        self._signals = signals
        folder = spec.run.attempt(spec.job.number, spec.attempt_number)
        self._log = ServiceLog(folder, spec.copy.label, link)
        self._project = ProjectWatch(spec.run, spec.job, folder, rank=None)
        self._process: ServiceProcess | None = None  # None before its start, and after its death.
        self._port = 0
        self._usage = descendants.Usage()
        self._report_at = math.inf
        self._mention_at = math.inf
        self._grace_s: float | None = None  # The service is to be ended, and has this long.
        self._has_failed = False

    def run(self, messages: list[dict[str, Any]]) -> None:
        while True:
            for message in messages:
                self._obey(message)
            if self._grace_s is not None:
                break
            self._check()
            self._report_if_due()
            messages = self._wait(self._process.pause_s() if self._process else 60)
        self._finish(self._grace_s)

    def _wait(self, seconds: float) -> list[dict[str, Any]]:
        listened = [] if self._link.is_closed else [self._link.socket.fileno()]
        received = self._log.times.wait(self._signals, seconds, *listened)
        self._log.publish()
        messages = self._link.receive()
        if self._link.is_closed or system.ORPHANED in received:
            self._grace_s = 0
            return []
        return messages

    def _obey(self, message: dict[str, Any]) -> None:
        if "start" in message:
            try:
                self._start(message["start"])
            except (OSError, Refused) as error:
                self._fail(Death(f"could not be started: {error}"))
        elif "is_suspected" in message:
            self._link.send(is_listening=self._examine(message["is_suspected"]))
        else:
            self._grace_s = message["end_s"]

    def _start(self, everyone: Addresses) -> None:
        spec = self._spec
        service = spec.copy.service
        environment.undo_opening(os.environ)
        rank_start.show_jobs_gpus(spec.job)
        own_gpus = variables.own_gpus(spec.copy)
        if len(own_gpus) < service.gpus:
            raise Refused(rank_start.NO_GPUS_NAMED.format(spec.job.size.most_gpus))
        env = rank_start.job_variables(spec.run, spec.job, spec.attempt, spec.attempt_number)
        os.makedirs(env[environment.JOB_DIR], exist_ok=True)
        env = variables.for_service(os.environ, spec.job, spec.copy, own_gpus, everyone, spec.secret) | env
        env |= self._late_env(env) | self._project.variables
        if "SLURMD_NODENAME" in env:
            env |= rank_environment.triton_cache(env, env[environment.JOB_DIR])
        text = addresses.filled(service.command, everyone).replace(JOB_ID, spec.attempt.id)
        cwd = spec.run.launch(spec.job.launch).program().cwd
        command = Command(dataclasses.replace(service, command=text), env, cwd, self._log.path, spec.is_shielded)
        self._port = int(env["PORT"])
        self._process = ServiceProcess(command, self._log.descriptor)
        self._project.start(self._process.pid)
        self._link.send(pid=self._process.pid, gpus=own_gpus)
        self._mention_at = time.monotonic() + _SLOW_START_S

    def _late_env(self, env: dict[str, str]) -> dict[str, str]:
        """Return those values of `env_set` that no record may hold."""
        job = self._spec.job
        if not job.late_env:
            return {}
        from orchestrate.job.rank import hydra_job

        os.environ.update({name: value for name, value in env.items() if name.startswith("ORCHESTRATE_")})
        try:
            return hydra_job.env_set(hydra_job.load_config(self._spec.run, job)[0], job.late_env)
        except Exception as error:  # Unpickling and resolving may raise anything.
            raise Refused(f"hydra.job.env_set: {error}") from None

    def _check(self) -> None:
        if self._process is None:
            return
        was_ready = self._process.is_ready
        death = self._process.check()
        if death:
            self._fail(death)
        elif self._process.is_ready and not was_ready:
            self._mention_at = math.inf
            self._report_at = 0
            self._link.send(is_ready=True)
        elif time.monotonic() > self._mention_at:
            self._mention_at = math.inf
            self._link.send(why_not_ready=self._process.why_not_ready())

    def _fail(self, death: Death) -> None:
        noticed = time.time()
        advice = death.advice
        was_starting = self._process is not None and not self._process.is_ready
        if was_starting and self._is_port_a_strangers():
            advice += f" A process that is not the service's has taken port {self._port}."
        if was_starting and death.code is None:
            advice += f" If it only needs longer, raise {KEY}.{self._spec.copy.name}.ready_timeout_s."
        elif was_starting:
            death = dataclasses.replace(death, what=f"{death.what} before it was ready")
        if self._project.failure:
            death = Death(_CHANGED.format(self._project.failure))
        self._process = None
        self._has_failed = True
        self._link.send(failure=ServiceFailure(noticed, death.what, death.code, self._log.last_lines(), advice.strip()))

    def _is_port_a_strangers(self) -> bool:
        is_ours = any(each.port == self._port for each in ports.listeners())
        return not (is_ours or ports.is_free(self._port, despite_old_connections=True))

    def _report_if_due(self) -> None:
        """A stall report says what a service does while a rank waits for it."""
        if self._process is None or time.monotonic() < self._report_at:
            return
        self._report_at = time.monotonic() + self._spec.job.settings.progress_interval_s
        activity = "working" if any(self._usage.measure({})) else "idle"
        for each in descendants.of_the_program():
            with contextlib.suppress(psutil.Error):
                if activity == "idle" and each.status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP):
                    activity = "suspended"
        self._link.send(activity=activity)

    def _examine(self, is_suspected: bool) -> bool:
        """A rank has failed. Watch whether the service is dying, and return whether it listens.

        `is_suspected` says that the rank's error is one of a lost connection.
        """
        began = time.monotonic()
        while self._process and self._grace_s is None:
            is_listening = self._process.is_listening()
            waited_s = time.monotonic() - began
            if is_suspected and self._process.has_listened and not is_listening:
                if waited_s > _CLOSING_S:
                    self._fail(Death("has stopped listening on its port"))
            elif waited_s > (_SUSPECTED_S if is_suspected else _UNSUSPECTED_S):
                return is_listening
            self._wait_for_end(0.1)
            self._check()
        return False

    def _wait_for_end(self, seconds: float) -> bool:
        """Return whether the supervisor wants the service killed now."""
        for message in self._wait(seconds):
            self._grace_s = message.get("end_s", self._grace_s)
        return self._grace_s == 0

    def _finish(self, grace_s: float) -> None:
        killed = process.end_all(grace_s, self._wait_for_end)
        if killed:
            self._log.write(f"{killed} did not end at SIGTERM, and was killed")
        self._log.publish(is_last=True)
        warnings = self._project.finish()
        if self._project.failure and not self._has_failed:
            self._link.send(failure=ServiceFailure(0, _CHANGED.format(self._project.failure)))  # From its start on.
        self._link.send(has_ended=True, warnings=warnings)
        self._link.wait_until_closed()
