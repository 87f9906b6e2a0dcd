"""`doctor`: checks this machine or an allocation, through a real launch. Without GPUs it ends within a minute."""

import argparse
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

from orchestrate import backends
from orchestrate.backends import control
from orchestrate.cli.doctor import facts
from orchestrate.cli.doctor.findings import OK, PROBLEM, WARNING, Finding, Results
from orchestrate.cli.options import backend_of, launcher_overrides
from orchestrate.console.screen import Screen
from orchestrate.runs import find
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State
from orchestrate.util import gpus, system
from orchestrate.util.configs import quoted
from orchestrate.util.errors import Refused

_SLOW_NVML_S = 3
_STUCK_NVML_S = 60  # Without persistence mode, NVML takes up to 3 s for each GPU.
_LAUNCH_S = 52
_CPU_LIMIT_MIN = 5
_GPU_LIMIT_MIN = 20  # The second has room for each of NCCL's trials to hang.


def doctor(options: argparse.Namespace) -> int:
    options.backend = backend_of(options)
    if not options.backend:
        raise Refused("say what to check: doctor -l (this machine) or doctor -g (an allocation).")
    findings = [facts.versions(), facts.stale_variables()]
    is_here = backends.choose(options.backend, options.inside).runs_on_this_machine
    if is_here:
        findings += [*_gpus(), *facts.limits()]
    results = Results(options.json)
    results.add(*findings)
    results.add(*_launch(options, is_here))
    return results.conclude()


def _gpus() -> list[Finding]:
    """NVML can hang on a GPU that has fallen off the bus."""
    found: list[list[Finding]] = []

    def ask_nvml() -> None:
        try:
            found.append([facts.of_gpu(gpu) for gpu in gpus.available()] or [Finding(OK, "no GPU: jobs use the CPU")])
        except Refused as refusal:
            found.append([Finding(PROBLEM, str(refusal))])

    thread = threading.Thread(target=ask_nvml, daemon=True)
    began = time.monotonic()
    thread.start()
    thread.join(_STUCK_NVML_S)
    if not found:
        return [Finding(PROBLEM, f"NVML has not answered in {_STUCK_NVML_S} s: the driver or a GPU is stuck")]
    seconds = time.monotonic() - began
    if seconds > _SLOW_NVML_S:
        slow = f"NVML took {seconds:.0f} s to start, as every launch will. Is persistence mode on (nvidia-smi -pm 1)?"
        return [*found[0], Finding(WARNING, slow)]
    return found[0]


def _launch(options: argparse.Namespace, is_here: bool) -> list[Finding]:
    try:
        Path("outputs/doctor").mkdir(parents=True, exist_ok=True)
        run = RunFolder(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d_%H-%M-%S-"), dir="outputs/doctor"))
    except OSError as error:
        return [Finding(PROBLEM, f"cannot write to outputs/ ({error.strerror}): launch from another directory")]
    enter = f"import sys; sys.path.append({str(system.PACKAGE.parent)!r}); import orchestrate.__main__"
    command = [sys.executable, "-c", enter, backends.KINDS[options.backend].flags[0], f"--name={find.DOCTOR}"]
    command += [f"--config-dir={options.config_dir}"] if options.config_dir else []
    command += [f"--in={options.inside}"] if options.inside else []
    command += ["task._target_=orchestrate.cli.doctor.checkup.check", f"hydra.sweep.dir={quoted(str(run.path))}"]
    limit_min = _GPU_LIMIT_MIN if gpus.torch_platform() else _CPU_LIMIT_MIN
    command += ["hydra.launcher.snapshot=false", f"hydra.launcher.timeout_min={limit_min}"]
    command += [*options.overrides, *launcher_overrides(options)]
    env = os.environ | {facts.DEADLINE: str(time.time() + _LAUNCH_S - 6), facts.ON_OTHER_HOSTS: "" if is_here else "1"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, env=env) as launch:
        try:
            said = _wait_for(launch, run)
        except subprocess.TimeoutExpired as expired:
            said = (expired.stderr or b"") + b"It had not finished in time, and was cancelled."
        finally:
            launch.kill()
    statuses = control.survey(run)
    control.cancel(run, statuses)
    if statuses and statuses[0].verdict and statuses[0].verdict.result:
        return [Finding(*finding) for finding in statuses[0].verdict.result]
    lines = said.decode(errors="backslashreplace").strip().splitlines()[-15:]
    return [Finding(PROBLEM, "\n".join(["the test launch did not complete:", *lines]))]


def _wait_for(launch: "subprocess.Popen[bytes]", run: RunFolder) -> bytes:
    """Return what the launch has said. A job that runs on GPUs gets longer, but not one that waits for them."""
    try:
        return launch.communicate(timeout=_LAUNCH_S)[1]
    except subprocess.TimeoutExpired:
        if not any(each.state is State.RUNNING and each.job.size.most_gpus for each in control.survey(run)):
            raise
    Screen().say(f"the test job is running. NCCL starts slowly, so this may take {_GPU_LIMIT_MIN} minutes")
    return launch.communicate(timeout=_GPU_LIMIT_MIN * 60)[1]
