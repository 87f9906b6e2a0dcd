"""The fault campaign: sweeps of the built-in task, hit by faults at random moments.

Each command gets one fault, and all is checked after it. The sweep is then resumed, into the next fault,
until it is complete, and must end with the weights of an undisturbed one.

    python tests/campaign.py --faults 200 [--seed N] [--only 'SIGKILL rank']
    tests/cluster/with-lab python tests/campaign.py --faults 20 --cluster

The seed chooses the faults and their moments. Where a job then stands depends on the machine's speed.
"""

import argparse
import contextlib
import fcntl
import itertools
import os
import random
import re
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import faults
import nfs
import psutil
from harness import Project, same_bits, slurm, stand_in_gpus, wait_for

from orchestrate.console import report
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder

SWEEP = ["seed=0,1", "task.epochs=3", "task.checkpoint_every=10", "model.dropout=0.1", "data.train.shift=1"]
SWEEP += ["data.workers=1", "hydra.launcher.stop_grace_s=4", "hydra.sweep.dir=disk/run"]
LOCAL = ["-l", "-n2", "hydra.launcher.stall_kill_s=4"]
CLUSTER = ["-g", "--nodes=2", "-n1", "hydra.launcher.stall_kill_s=60"]
DONE = ["completed"] * 2
# A fault comes at a random moment within one of these spans, each known by what the console shows as it begins.
PHASES = {"start-up": "", "training": ": rank", "shutdown": "epoch 3/3"}


class Trial:
    """One sweep, from its launch to its completion."""

    def __init__(self, folder, cluster):
        self.project, self.cluster = Project(folder), cluster
        self.disk, self.temporary, self.run = folder / "disk", folder / "tmp", RunFolder(folder / "disk/run")
        self.disk.mkdir(), self.temporary.mkdir()
        self.project.env |= stand_in_gpus(2) | {"TMPDIR": str(self.temporary), "PYTHONPATH": ""}
        self.command = [*(CLUSTER if cluster else LOCAL), *SWEEP]

    def jobs(self):
        return report.rows(self.run) if self.run.record.exists() else []

    def undisturbed(self):
        """Returns how long each phase takes."""
        launch, times = self.project.start(*self.command), []
        for text in PHASES.values():
            launch.shows(text, count=3 if text.startswith("epoch") else 1)
            times.append(time.monotonic())
        launch.ends()
        return {
            phase: end - start for phase, start, end in zip(PHASES, times, [*times[1:], time.monotonic()], strict=True)
        }

    def disturbed(self, fault, phase, delay, rng):
        """One command with one fault. Returns the hit, if there was anything to hit, and the jobs afterwards."""
        before, logged_before = self.jobs(), self.logged()
        # A fault before submission leaves nothing to resume, and the command is simply given again.
        launch = self.project.start(*(["resume", self.run.path] if before else self.command))
        wait_for(lambda: PHASES[phase] in launch.out + launch.err or launch.poll() is not None, phase, 240)
        time.sleep(delay)
        hit = faults.inject(fault, launch, self.run, rng) if fault else None
        launch.ends(None, timeout=400)
        self.check_nothing_is_left()
        faults.free_the_disk(self.run)
        self.check_status(launch, hit, before, after := self.jobs())
        self.check_lines(launch, hit, self.logged() - logged_before)
        return hit, after

    def logged(self):
        """The lines of the ranks' stdout, as the console labels them."""
        return Counter(
            f"[job {path.parent.stem} rank {path.stem[4:]}] {line}"
            for path in self.run.meta.glob("attempts/*/rank*.out")
            for line in re.findall(r"((?:epoch|saved|resuming) [^\r\n]*)\n", path.read_bytes().decode())
        )

    def check_nothing_is_left(self):
        if self.cluster:
            wait_for(lambda: not slurm("squeue", "-h"), "Slurm's queue to empty")
        self.project.is_left_clean(15)
        for lease in (self.project.path / ".leases").glob("*"):
            with lease.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        owners = {int(path.name.split("_")[1]): path for path in Path("/dev/shm").glob("torch_*")}
        assert not [path for pid, path in owners.items() if not psutil.pid_exists(pid) and path.exists()]
        left = [path.name for path in self.temporary.iterdir() if not path.name.startswith("torchinductor")]
        assert self.cluster or not left, f"left in TMPDIR: {left}"  # nothing can clear up a dead node

    def check_status(self, launch, hit, before, after):
        states = [job["state"] for job in after]
        assert len(states) in (0, 2) and not {"pending", "running"} & set(states), states
        if launch.returncode in (0, 1):
            assert (launch.returncode == 0) == (states == DONE), (launch.returncode, states)
        assert not any(line.startswith("Traceback") for line in launch.err.splitlines()), launch.err
        assert all(job in after for job in before if job["state"] == "completed"), "a result has changed"
        assert hit or states == DONE, f"it failed by itself: {launch.err}"
        for job in after:
            if hit and job not in before:
                assert hit.explains(job), f"{hit} does not explain {job}"

    def check_lines(self, launch, hit, logged):
        shown = Counter(launch.out.splitlines())
        if not (hit and hit.fault == "SIGKILL console"):
            assert not logged - shown, f"logged, but not shown: {logged - shown}"

    def check_equals(self, reference):
        def scores(trial):
            lines = {re.sub(r"  loss \S+", "", line) for line in trial.logged() if "] epoch" in line}
            return lines, [metrics.curve(trial.run.metrics(number), "val_loss") for number in range(2)]

        assert scores(self) == scores(reference), "an epoch's line or metric is missing, or differs"
        for job, expected in zip(self.jobs(), reference.jobs(), strict=True):
            assert job["result"] == expected["result"] and same_bits(job, expected), "other weights"


def outcome(job):
    why = f" ({job['failure']['message'][:110]})" if job["failure"] else ""
    return f"{job['state']} in attempt {job['attempts']}{why}"


def campaign(folder, count, seed, cluster=False, only=(), say=print):
    """Returns the faults that hit, and the findings."""
    rng, hits, findings = random.Random(seed), [], []
    kinds = list(only or (faults.ON_THE_CLUSTER if cluster else faults.LOCAL))
    planned = (kind for _ in itertools.count() for kind in rng.sample(kinds, len(kinds)))
    seconds, fault = (reference := Trial(folder / "reference", cluster)).undisturbed(), next(planned)
    for number in itertools.takewhile(lambda _: len(hits) + len(findings) < count, itertools.count()):
        trial, states = Trial(folder / str(number), cluster), []
        try:
            with nfs.shared(trial.disk) if cluster else faults.small_disk(trial.disk):
                while states != DONE:
                    phase = rng.choices(list(PHASES), weights=(2, 6, 2))[0]
                    share = 1 - states.count("completed") / 2 if phase == "training" else 1
                    delay = rng.uniform(0, seconds[phase] * share)
                    moment = random.Random(rng.random())
                    hit, jobs = trial.disturbed(fault if len(hits) < count else None, phase, delay, moment)
                    states = [job["state"] for job in jobs]
                    what = f"{fault if hit else 'no fault':19} {phase} +{delay:4.1f} s"
                    say(f"sweep {number:<3} {what}  {', '.join(map(outcome, jobs)) or 'not submitted'}")
                    if hit:
                        hits.append(fault)
                        fault = next(planned)
                trial.check_equals(reference)
            shutil.rmtree(trial.project.path)
        except (AssertionError, OSError, subprocess.SubprocessError) as finding:
            findings.append(f"{fault}, in {trial.project.path}: {finding!r:.2000}")
            say("FINDING", findings[-1])
            fault = next(planned)
            with contextlib.suppress(AssertionError):
                trial.project.close()
    return hits, findings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--only", action="append", choices=sorted({*faults.LOCAL, *faults.ON_THE_CLUSTER}))
    options = parser.parse_args()
    if options.cluster and "TEST_CLUSTER" not in os.environ:
        parser.error("--cluster cancels jobs and kills nodes, so it runs only under tests/cluster/with-lab")
    if not options.cluster and set(options.only or ()) & set(faults.ON_THE_CLUSTER):
        parser.error("that fault needs --cluster")
    sys.stdout.reconfigure(line_buffering=True)
    folder = Path(tempfile.mkdtemp(prefix="campaign-"))
    hits, findings = campaign(folder, options.faults, options.seed, options.cluster, options.only or ())
    print(f"{len(hits)} faults, {len(findings)} findings", *findings, sep="\n")
    if not findings:
        shutil.rmtree(folder)
    sys.exit(bool(findings))
