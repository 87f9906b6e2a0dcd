"""The services of a job under `--debug`, which has no supervisor. Their small guards write to the terminal."""

import atexit
import dataclasses
import os
import signal
import sys
from pathlib import Path

from orchestrate.console.stream import Tail
from orchestrate.job.guard.service import ports, process, variables
from orchestrate.job.guard.service.process import Command, ServiceProcess
from orchestrate.runs import addresses, services
from orchestrate.runs.folder import JOB_ID, AttemptFolder
from orchestrate.runs.records import Job
from orchestrate.util import environment, processes, system
from orchestrate.util.errors import Refused

_GRACE_S = 10
_READY = b"r"
_LONGEST_PAUSE_S = 0.2


def start(job: Job, folder: Path, spare_gpus: list[str], late_env: dict[str, str]) -> None:
    """Return once all are ready, and `${service:NAME}` works. They end with this process."""
    copies = services.copies(job)
    needed = sum(copy.service.gpus for copy in copies)
    if needed > len(spare_gpus):
        raise Refused(
            f"the job's services need {needed} GPU(s), and this machine has {len(spare_gpus)} beside the rank's. "
            "Lower hydra.launcher.services.NAME.gpus."
        )
    claims = {copy.name: ports.Claim() for copy in copies}
    everyone = {name: [f"127.0.0.1:{claim.port}"] for name, claim in claims.items()}
    secret = os.urandom(16).hex()
    job = dataclasses.replace(job, env=job.env | late_env)
    for copy in copies:
        own_gpus = spare_gpus[copy.first_gpu - job.size.gpus_per_node :][: copy.service.gpus]
        env = variables.for_service(os.environ, job, copy, own_gpus, everyone, secret)
        env[environment.JOB_DIR] = str(folder)
        text = addresses.filled(copy.service.command, everyone).replace(JOB_ID, "debug")
        log = AttemptFolder(folder, job.number, 0).service_log(copy.label)
        _start_one(copy.name, Command(dataclasses.replace(copy.service, command=text), env, os.getcwd(), log))
    os.environ.update(addresses.variables(everyone, secret, os.environ))
    addresses.add_resolver()


def _start_one(name: str, command: Command) -> None:
    reader, writer = os.pipe()
    guard = processes.fork(lambda: _guard(name, command, writer), signal.SIGHUP)
    os.close(writer)
    atexit.register(_end, guard, os.getpid())  # Python runs the latest handler first.
    with open(reader, "rb") as news:
        if news.read(1) != _READY:
            raise SystemExit(1)


def _end(guard: int, parent: int) -> None:
    if os.getpid() == parent:
        processes.send(guard, signal.SIGHUP)
        processes.wait_for(guard)


def _guard(name: str, command: Command, news: int) -> None:
    os.setsid()  # Ctrl-C is for the debugger.
    signals = processes.Signals(signal.SIGHUP)
    system.adopt_orphans()
    service = ServiceProcess(command, os.open(command.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666))
    tail = Tail(command.log)

    def wait(seconds: float) -> bool:
        received = signals.wait(seconds)[0]
        for line in tail.splitter.feed(tail.read()).splitlines():
            print(f"[{name}] {line}", file=sys.stderr, flush=True)
        return signal.SIGHUP in received

    while not wait(min(service.pause_s(), _LONGEST_PAUSE_S)):
        was_ready = service.is_ready
        death = service.check()
        if death:
            wait(0)
            print(f"service {name} {death.what}. {death.advice}".strip(), file=sys.stderr, flush=True)
            break
        if service.is_ready and not was_ready:
            os.write(news, _READY)
    process.end_all(_GRACE_S, wait)
