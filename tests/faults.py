"""The campaign's faults: how each is injected, and what `status` may say afterwards."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from dataclasses import dataclass

import psutil
from harness import lab, slurm

from orchestrate.runs import services

SERVICES_GUARD = "service guard"  # The name of that process.

# For each fault, the ends other than `completed` that it may give a job: a state, or the kind of a failure.
_ENDED = {"stopped", "cancelled"}
_LOCAL = {
    "SIGKILL console": _ENDED,
    "SIGTERM console": _ENDED,
    "SIGSTOP console": set(),
    "SIGKILL queue": _ENDED,
    "SIGTERM queue": _ENDED,
    "SIGSTOP queue": set(),
    "SIGKILL supervisor": {"lost"},
    "SIGTERM supervisor": _ENDED,
    "SIGSTOP supervisor": set(),
    "SIGKILL store": {"lost"},
    "SIGTERM store": set(),
    "SIGSTOP store": set(),
    "SIGKILL guard": {"lost"},
    "SIGTERM guard": _ENDED,
    "SIGSTOP guard": set(),
    "SIGKILL rank": {"signal"},
    "SIGTERM rank": {"signal", "stopped"},
    "SIGSTOP rank": {"hang"},
    "SIGKILL server": {"exception"},
    "SIGTERM server": set(),
    "SIGSTOP server": {"hang"},
    "SIGKILL worker": {"exception"},
    "SIGTERM worker": set(),
    "SIGSTOP worker": {"hang"},
    "full disk": {"exception", "lost", "cancelled"},
}
# These need the sweep `services`. A service is a shell, its child is the server, and the other service is a daemon.
OF_SERVICES = {
    "SIGKILL service": {"service"},
    "SIGTERM service": {"service"},
    "SIGSTOP service": {"service"},
    "SIGKILL service's child": {"service"},
    "SIGTERM service's child": {"service"},
    "SIGSTOP service's child": {"service"},
    "SIGKILL service's guard": {"service"},
    "SIGTERM service's guard": set(),
    "SIGSTOP service's guard": set(),
}
ON_THE_CLUSTER = {
    "preemption": set(),
    "scancel": {"cancelled"},
    "dead node": {"lost", "scheduler", "service"},
    "controller restart": set(),
}
OF_SERVICES_NODES = {"dead service node": {"service", "scheduler"}}
ENDS = _LOCAL | OF_SERVICES | ON_THE_CLUSTER | OF_SERVICES_NODES
# After one of these the command ends, or runs on without further faults.
OF_THE_COMMAND = {"SIGKILL console", "SIGTERM console", "SIGKILL queue", "SIGTERM queue", "full disk", "scancel"}
LOCAL = [fault for fault in _LOCAL if fault != "full disk" or os.geteuid() == 0]
LOCAL += [fault for fault in LOCAL if fault not in OF_THE_COMMAND and not fault.startswith("SIGSTOP")] * 2


@dataclass(frozen=True)
class Hit:
    fault: str
    job: int | None = None  # These are known where the victim is part of one job, attempt and rank.
    attempt: int | None = None
    rank: int | None = None
    service: str | None = None

    def explains(self, attempt, verdict):
        failure = verdict.failure
        if self.job not in (None, attempt.job) or self.attempt not in (None, attempt.number):
            return False
        if failure and self.rank not in (None, failure.rank):
            return False
        if failure and failure.kind == "service" and not self._names_its_service(failure.message):
            return False
        if verdict.again and verdict.stop == "preempt":  # Slurm signals both alike, so only the job's end tells which.
            return self.fault in ("preemption", "scancel")
        if failure and failure.kind == "exception" and self.fault != "full disk":
            return "DataLoader worker" in failure.message and "exception" in _LOCAL.get(self.fault, ())
        return (failure.kind if failure else verdict.state.value) in ENDS[self.fault]

    def _names_its_service(self, message):
        return self.service is not None and re.search(rf"\bservice {self.service}\b", message)


def explain(hits, attempt, verdict):
    return verdict.state.value == "completed" or any(hit.explains(attempt, verdict) for hit in hits)


def may_pair(*faults):
    """A suspended helper is continued by its parent, so nothing can continue it once that has been killed."""
    return not any(re.fullmatch("SIGSTOP (queue|supervisor|(service's )?guard)", fault) for fault in faults)


def inject(fault, launch, run, rng):
    """None if the launch ended before there was anything to hit."""
    if launch.poll() is not None:
        return None
    if fault == "full disk":
        with contextlib.suppress(OSError):
            (run.path.parent / "filler").write_bytes(bytes(70 << 20))
    elif fault == "preemption":
        slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")
    elif fault == "scancel":
        while not slurm("squeue", "-h"):
            if launch.poll() is not None:
                return None
        slurm("scancel", "--me")
    elif fault in ("dead node", "controller restart"):
        host = "head" if "controller" in fault else rng.choice(["node1", "node2"])
        lab("crash", host)
        time.sleep(rng.uniform(1, 70 if host == "head" else 40))
        lab("revive", host)
        return Hit(fault, service="far")  # The other service dies with its supervisor.
    elif fault == "dead service node":
        return _crash_services_node(fault, launch, run, rng)
    elif fault in OF_SERVICES:
        return _signal_service(fault, launch, run, rng)
    else:
        return _signal(fault, launch, run, rng)
    return Hit(fault)


def _signal(fault, launch, run, rng):
    name, target = fault.split()
    while launch.poll() is None:
        with contextlib.suppress(psutil.Error, IndexError):
            victim = rng.choice(_roles(launch)[target])
            hit = Hit(fault, *_place(victim, target, run))
            victim.send_signal(getattr(signal, name))
            if fault == "SIGSTOP console":  # as by Ctrl-Z and `fg`
                time.sleep(2)
                launch.send_signal(signal.SIGCONT)
            elif fault == "SIGSTOP rank":
                _continue_later(victim)
            return hit
        time.sleep(0.02)
    return None


def _live_services(run):
    """Return the attempt and the record of each service that has been started, and not ended."""
    attempts = [each for of_job in run.attempts().values() for each in of_job] if run.record.exists() else []
    found = [(each, services.of_attempt(each, each.names(), True)) for each in attempts if not each.verdict()]
    return [(attempt, one) for attempt, statuses in found for one in statuses if one.pid and one.state.live]


def _signal_service(fault, launch, run, rng):
    name, target = fault.split(" ", 1)
    while launch.poll() is None:
        with contextlib.suppress(psutil.Error, IndexError):
            attempt, service = rng.choice(_live_services(run))
            server = rng.choice(_servers_at(service.address))
            victim = server
            if target == "service":
                victim = psutil.Process(service.pid)
            elif target == "service's guard":
                victim = next(each for each in server.parents() if each.name() == SERVICES_GUARD)
            victim.send_signal(getattr(signal, name))
            return Hit(fault, attempt.job, attempt.number, service=service.name)
        time.sleep(0.02)
    return None


def _servers_at(address):
    found = []
    for process in psutil.process_iter(["cmdline"]):
        if "server.py" in (process.info["cmdline"] or ()):
            env = process.environ()
            if f"{env.get('HOST')}:{env.get('PORT')}" == address:
                found.append(process)
    return found


def _crash_services_node(fault, launch, run, rng):
    while launch.poll() is None:
        for attempt, service in _live_services(run):
            if service.name == "far":
                lab("crash", service.host)
                time.sleep(rng.uniform(1, 40))
                lab("revive", service.host)
                return Hit(fault, attempt.job, service=service.name)
        time.sleep(0.1)
    return None


def _continue_later(rank):
    """A suspended rank that no peer waits for is reported and not ended. Its user would continue it."""
    timer = threading.Timer(90, lambda: rank.is_running() and rank.resume())
    timer.daemon = True
    timer.start()


def _roles(launch):
    def below(parents):
        return [child for parent in parents for child in parent.children() if child.status() != psutil.STATUS_ZOMBIE]

    found = {"console": [psutil.Process(launch.pid)]}
    found["queue"] = [child for child in below(found["console"]) if "queue" in child.cmdline()]
    found["supervisor"] = below(found["queue"])
    helpers = [each for each in below(found["supervisor"]) if each.name() != SERVICES_GUARD]
    found["guard"] = [each for each in helpers if os.getsid(each.pid) == each.pid]
    found["store"] = [each for each in helpers if each not in found["guard"] and each.num_threads() > 1]
    found["rank"] = below(found["guard"])
    found["server"] = [each for each in below(found["rank"]) if each.name() != "pt_data_worker"]
    found["server"] += [each for each in below(found["server"]) if each.name() != "pt_data_worker"]
    found["worker"] = [each for each in below(found["rank"] + found["server"]) if each.name() == "pt_data_worker"]
    return found


def _place(victim, target, run):
    """Return the job, attempt and rank that a process belongs to, as far as the run folder knows yet."""
    family = {each.pid for each in (victim, *victim.parents(), *victim.children(recursive=True))}
    if target in ("supervisor", "guard", "rank", "server", "worker"):
        for path in run.meta.glob("attempts/*/ranks/*.placement"):
            if json.loads(path.read_text())["pid"] in family:
                job, attempt = map(int, path.parents[1].name.split("."))
                return (job,) if target == "supervisor" else (job, attempt, int(path.stem))
    return ()


@contextlib.contextmanager
def small_disk(folder):
    """Only root can make one."""
    if os.geteuid():
        yield
        return
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", folder], check=True)
    try:
        yield
    except BaseException:
        shutil.copytree(folder, folder.parent / "evidence", symlinks=True)
        raise
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def free_the_disk(run):
    (run.path.parent / "filler").unlink(missing_ok=True)
