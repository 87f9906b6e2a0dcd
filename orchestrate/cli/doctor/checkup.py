"""The task that `doctor` launches. If an all-reduce fails, it tries other settings until one passes.

Each trial runs in a child of the rank, which is killed if it hangs.
"""

import json
import os
import signal
import socket
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from datetime import timedelta
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist

from orchestrate.cli.doctor import facts
from orchestrate.cli.doctor.findings import OK, PROBLEM, WARNING, Finding
from orchestrate.runs import hints
from orchestrate.util import environment, gpus, processes, system

# A trial has this long to start its group, and then this long for the sum. NCCL's start has been seen to take 55 s.
_LIMITS_S = {"gloo": (8, 5), "nccl": (120, 30)}
_STORE_S = 200  # A rank whose trial has failed at once waits this long for those whose trial hangs.
_PASSED = b"\n"


@dataclass(frozen=True)
class Trial:
    backend: str
    env: dict[str, str] = field(default_factory=dict)
    cause: str = ""  # What was wrong, if this trial is the first to pass.


def check(cfg: Any) -> list[Finding]:
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    store = _store("doctor")

    def from_all(name: str, value: Any) -> list[Any]:
        store.set(f"{name}/{rank}", json.dumps(value))
        return [json.loads(store.get(f"{name}/{other}")) for other in range(world_size)]

    nodes = from_all("facts", _node_facts(cfg.data.workers))
    findings = [Finding(*finding) for node in nodes for finding in node]
    findings.append(Finding(OK, f"{os.environ['GROUP_WORLD_SIZE']} node(s) see the run folder"))
    everywhere = from_all("interfaces", _interfaces())
    interfaces = [name for name in everywhere[0] if all(name in names for names in everywhere)][:3]
    backends = ["gloo"]  # The training helpers use it beside NCCL too.
    if os.environ[environment.OWN_GPUS] and torch.version.cuda:
        backends.append("nccl")
    sums = [_check_backend(backend, interfaces, from_all) for backend in backends]
    return [*findings, _file_delay(from_all), *sums]


def _check_backend(backend: str, interfaces: list[str], from_all: Callable[[str, Any], list[Any]]) -> Finding:
    passed: list[bool] = []
    errors = []
    while trial := next_trial(backend, interfaces, passed):
        name = f"{backend}{len(passed)}"
        errors.append(list(filter(None, from_all(name, _try(trial, name)))))
        passed.append(not errors[-1])

    what = f"an all-reduce over {os.environ['WORLD_SIZE']} rank(s) with {backend}"
    if passed[0]:
        return Finding(OK, f"{what} passed")
    error = errors[0][0]
    advice = hints.of_the_machine(error) or "No setting helped: check the firewall, and run with NCCL_DEBUG=INFO"
    fix = first_fix(backend, interfaces, passed)
    if fix:
        advice = f"It passed with {' '.join(f'{k}={v}' for k, v in fix.env.items())}, so {fix.cause}"
    return Finding(PROBLEM, f"{what} failed: {error}\n{advice}")


def _file_delay(from_all: Callable[[str, Any], list[Any]]) -> Finding:
    """Measure how late the last rank's node sees a file that the first rank's has made."""
    if os.environ["GROUP_WORLD_SIZE"] == "1":
        return Finding(OK, "to measure how late one node sees another's files, use -g --nodes 2")
    rank = int(os.environ["RANK"])
    last = int(os.environ["WORLD_SIZE"]) - 1
    folder = Path(os.environ[environment.JOB_DIR])
    tests: list[Callable[[], bool]] = [lambda: "lateness" in os.listdir(folder), (folder / "lateness").exists]
    if rank == last:
        (folder / "lateness").exists()  # The client may remember this answer.
    from_all("looked", None)
    if rank == 0:
        (folder / "lateness").touch()
    from_all("made", None)
    began = time.time()
    delays = []
    deadline = max(began + 2, float(os.environ[facts.DEADLINE]))
    if rank == last:
        for is_shown in tests:
            while not (shown := is_shown()) and time.time() < deadline:
                time.sleep(0.05)
            delays.append([shown, time.time() - began])
    (is_listed, listed_s), (is_found, found_s) = from_all("delays", delays)[last]
    text = (
        f"a new file shows on another node after {'' if is_listed else 'more than '}{listed_s:.1f} s in a listing, "
        f"and after {'' if is_found else 'more than '}{found_s:.1f} s to a program that polls for its name"
    )
    return Finding(OK if is_listed and listed_s < 5 else WARNING, text)


def _store(prefix: str) -> Any:
    if os.environ["WORLD_SIZE"] == "1":
        return dist.HashStore()
    address = os.environ["MASTER_ADDR"]
    port = int(os.environ["MASTER_PORT"])
    return dist.PrefixStore(prefix, dist.TCPStore(address, port, timeout=timedelta(seconds=_STORE_S)))


def _node_facts(workers: Any) -> list[Finding]:
    """On this machine the command has looked for itself, at every GPU and not only the job's."""
    is_on_other_hosts = bool(os.environ[facts.ON_OTHER_HOSTS])
    first = os.environ[environment.LOCAL_RANK] == "0"
    own = gpus.describe(gpus.parse_visible(os.environ[environment.OWN_GPUS])) if is_on_other_hosts else []
    findings = [*map(facts.of_gpu, own), *(facts.limits() if is_on_other_hosts and first else [])]
    if first:
        ranks = int(os.environ["LOCAL_WORLD_SIZE"])
        cores = int(os.environ[environment.CORES]) * ranks if is_on_other_hosts else system.cores()
        findings.append(facts.of_cores(cores, ranks, environment.auto_workers() if workers == "auto" else workers))
    return [
        Finding(level, f"{socket.gethostname()}: {text}" if is_on_other_hosts else text) for level, text in findings
    ]


def _interfaces() -> list[str]:
    if os.environ["GROUP_WORLD_SIZE"] == "1":
        return [system.LOOPBACK_INTERFACE]
    addresses = psutil.net_if_addrs()
    usable = (name for name, each in addresses.items() if any(a.family == socket.AF_INET for a in each))
    return [name for name in usable if not name.startswith((system.LOOPBACK_INTERFACE, "docker", "veth"))]


def _try(trial: Trial, name: str) -> str | None:
    """Try one all-reduce, and return its error, if any."""
    reader, writer = socket.socketpair(type=socket.SOCK_SEQPACKET)

    def child() -> None:
        os.environ.update(trial.env)
        try:
            _start(trial.backend, _store(f"trial/{name}"))
            writer.send(_PASSED)
            _all_reduce(trial.backend)
            writer.send(_PASSED)
        except Exception as error:  # Whatever goes wrong is the finding.
            writer.send(str(error).strip().partition("\n")[0][:300].encode() or b"?")
        time.sleep(0.3)  # The peers may still be reading.

    with reader:
        pid = processes.fork(child)
        error = None
        writer.close()
        for step, seconds in zip(("start", "sum"), _LIMITS_S[trial.backend], strict=True):
            reader.settimeout(seconds)
            try:
                answer = reader.recv(4096) or f"the process died in its {step}".encode()
            except TimeoutError:
                answer = f"its {step} had not ended after {seconds} s".encode()
                processes.send(pid, signal.SIGKILL)
            if answer != _PASSED:
                error = answer.decode(errors="replace")
                break
        os.waitpid(pid, 0)
    return error


def _start(backend: str, store: Any) -> None:
    """Given a device, NCCL makes its communicator now, and not in the first collective."""
    device = torch.device("cuda", environment.own_device_index(os.environ) or 0) if backend == "nccl" else None
    rank = int(os.environ["RANK"])
    world_size = int(os.environ["WORLD_SIZE"])
    if device:
        torch.cuda.set_device(device)
    dist.init_process_group(backend, store=store, rank=rank, world_size=world_size, device_id=device)


def _all_reduce(backend: str) -> None:
    values = torch.ones(1 << 18, device="cuda" if backend == "nccl" else "cpu")
    dist.all_reduce(values)
    if not bool((values == dist.get_world_size()).all()):
        raise RuntimeError("the sum came out wrong")


def next_trial(backend: str, interfaces: Sequence[str], passed: Sequence[bool]) -> Trial | None:
    """`passed` has the result of each trial so far. None once there is no more to learn."""
    trials = _trials(backend, interfaces, passed)
    if first_fix(backend, interfaces, passed) or len(passed) >= len(trials):
        return None
    return trials[len(passed)]


def first_fix(backend: str, interfaces: Sequence[str], passed: Sequence[bool]) -> Trial | None:
    """Return the first trial of the job's own backend that passed."""
    results = zip(_trials(backend, interfaces, passed), passed, strict=False)
    return next((trial for trial, ok in results if ok and trial.backend == backend), None)


def _trials(backend: str, interfaces: Sequence[str], passed: Sequence[bool]) -> list[Trial]:
    wrong = "the network interface was wrong"
    if backend == "gloo":
        return [Trial("gloo"), *(Trial("gloo", {"GLOO_SOCKET_IFNAME": name}, wrong) for name in interfaces)]
    first = [Trial("nccl"), Trial("gloo")]
    of_gpus = [
        Trial("nccl", {"NCCL_P2P_DISABLE": "1"}, "peer-to-peer is broken, usually by ACS or the IOMMU"),
        Trial("nccl", {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}, "/dev/shm is too small"),
        Trial("nccl", {"NCCL_CUMEM_HOST_ENABLE": "0"}, "the container lacks NUMA rights (SYS_NICE)"),
    ]
    if len(passed) > 1 and not passed[1]:  # gloo fails too, which points to the network. But it may have its own fault.
        both = ("NCCL_SOCKET_IFNAME", "GLOO_SOCKET_IFNAME")
        return [*first, *(Trial("nccl", dict.fromkeys(both, name), wrong) for name in interfaces), *of_gpus]
    return [*first, *of_gpus, *(Trial("nccl", {"NCCL_SOCKET_IFNAME": name}, wrong) for name in interfaces)]
