"""The fault campaign: sweeps of the built-in task, hit by faults at random moments.

Each command gets one fault, and all is checked after it. The sweep is then resumed, into the next fault,
until it is complete, and must end with the weights of an undisturbed one.

    python tests/campaign.py --faults 200 [--seed N]
    tests/cluster/with-lab python tests/campaign.py --faults 20 --cluster

The seed chooses the faults and their moments. Where a job then stands depends on the machine's speed.
"""

import argparse
import contextlib
import fcntl
import itertools
import os
import random
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil
from harness import Project, lab, same_bits, slurm, stand_in_gpus, wait_for

from orchestrate.backends import status
from orchestrate.console import tables
from orchestrate.runs.folder import RunFolder

SWEEP = ["-n2", "seed=0,1", "task.epochs=3", "task.checkpoint_every=10", "model.dropout=0.1", "data.train.shift=1"]
SWEEP += [
    "data.workers=1",
    "hydra.launcher.stall_kill_s=4",
    "hydra.launcher.stop_grace_s=4",
    "hydra.sweep.dir=disk/run",
]
TARGETS = ("console", "queue", "supervisor", "guard", "store", "rank", "server", "worker")  # the queue is the template
LOCAL_FAULTS = [f"{name} {target}" for target in TARGETS for name in ("SIGKILL", "SIGTERM", "SIGSTOP")]
DONE = ["completed"] * 2
CLUSTER_FAULTS = ["preemption", "scancel", "dead node", "controller restart"]


class Trial:
    def __init__(self, folder, cluster):
        self.project, self.cluster = Project(folder), cluster
        self.project.env |= stand_in_gpus(2) | {"TMPDIR": str(folder), "PYTHONPATH": ""}
        self.disk, self.run = folder / "disk", RunFolder(folder / "disk/run")
        self.disk.mkdir()
        self.command = (
            ["-g", "--nodes=2", *SWEEP, "-n1", "hydra.launcher.stall_kill_s=60"] if cluster else ["-l", *SWEEP]
        )

    def jobs(self):
        return tables.rows(self.run, status.survey(self.run)) if self.run.record.exists() else []

    def undisturbed(self):
        began = time.monotonic()
        launch = self.project.start(*self.command)
        launch.shows("job 0 (")
        started = time.monotonic() - began
        launch.ends()
        return self.jobs(), started, time.monotonic() - began

    def disturbed(self, fault, delay, after_start, rng):
        """One command with one fault. Returns whether that hit, and the states in which it left the jobs."""
        before = self.jobs()
        # A fault before submission leaves nothing to resume, and the command is simply given again.
        launch = self.project.start(*(["resume", self.run.path] if len(before) == 2 else self.command))
        if after_start:
            launch.shows(": rank")
        time.sleep(delay)
        hit = fault and self.inject(fault, launch, rng)
        launch.ends(None, timeout=240)
        self.check_nothing_is_left()
        (self.disk / "filler").unlink(missing_ok=True)
        return hit, self.check_records(launch, before)

    @contextlib.contextmanager
    def small_disk(self):
        if self.cluster or os.geteuid():
            yield
            return
        subprocess.run(["mount", "-t", "tmpfs", "-o", "size=32m", "tmpfs", self.disk], check=True)
        try:
            yield
        except BaseException:
            shutil.copytree(self.disk, self.project.path / "evidence", symlinks=True)
            raise
        finally:
            subprocess.run(["umount", "--lazy", self.disk], check=True)

    def inject(self, fault, launch, rng):
        """False if the launch ended before there was anything to hit."""
        if launch.poll() is not None:
            return False
        if fault == "full disk":
            with contextlib.suppress(OSError):
                (self.disk / "filler").write_bytes(bytes(40 << 20))
        elif fault == "preemption":
            slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")
        elif fault == "scancel":
            slurm("scancel", "--me")
        elif fault in ("dead node", "controller restart"):
            host = "head" if "controller" in fault else rng.choice(["node1", "node2"])
            lab("crash", host)
            time.sleep(rng.uniform(1, 10 if host == "head" else 40))
            lab("revive", host)
        else:
            name, target = fault.split()
            while launch.poll() is None:
                with contextlib.suppress(psutil.Error, IndexError):
                    rng.choice(self.roles(launch)[target]).send_signal(getattr(signal, name))
                    if fault == "SIGSTOP console":  # as by Ctrl-Z and `fg`
                        time.sleep(2)
                        launch.send_signal(signal.SIGCONT)
                    return True
                time.sleep(0.02)
            return False
        return True

    def roles(self, launch):
        def below(parents):
            return [child for parent in parents for child in parent.children()]

        found = {"console": [psutil.Process(launch.pid)]}
        found["queue"] = [child for child in below(found["console"]) if "queue" in child.cmdline()]
        found["supervisor"] = below(found["queue"])
        helpers = below(found["supervisor"])
        found["guard"] = [each for each in helpers if os.getsid(each.pid) == each.pid]
        found["store"] = [each for each in helpers if each not in found["guard"]]
        found["rank"] = below(found["guard"])
        found["server"] = below(found["rank"])
        found["server"] += [each for each in below(found["server"]) if each.name() != "pt_data_worker"]
        found["worker"] = [each for each in below(found["server"]) if each.name() == "pt_data_worker"]
        return found

    def check_nothing_is_left(self):
        if self.cluster:
            wait_for(lambda: not slurm("squeue", "-h"), "Slurm's queue to empty")
        self.project.is_left_clean(15)
        for lease in (self.project.path / ".leases").glob("*"):
            with lease.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        owners = {int(path.name.split("_")[1]): path for path in Path("/dev/shm").glob("torch_*")}
        assert not [path for pid, path in owners.items() if not psutil.pid_exists(pid) and path.exists()]

    def check_records(self, launch, before):
        after = self.jobs()
        states = [job["state"] for job in after]
        assert not {"pending", "running"} & set(states), states
        if launch.returncode in (0, 1):
            assert (launch.returncode == 0) == (states == DONE), (launch.returncode, states)
        assert not any(line.startswith("Traceback") for line in launch.err.splitlines()), launch.err
        assert all(job in after for job in before if job["state"] == "completed")
        logged = "".join(path.read_text() for path in self.run.meta.glob("attempts/*/rank*.out"))
        assert all(line.partition("] ")[2] in logged for line in launch.out.splitlines())
        return states


def campaign(folder, faults, seed, cluster=False, say=print):
    """Returns a count of the faults that hit, and the findings."""
    rng, hits, findings = random.Random(seed), Counter(), []
    kinds = CLUSTER_FAULTS if cluster else LOCAL_FAULTS + ["full disk"] * 2 * (os.geteuid() == 0)
    planned = (kind for _ in itertools.count() for kind in rng.sample(kinds, len(kinds)))
    reference, started, ended = Trial(folder / "reference", cluster).undisturbed()
    for number in itertools.takewhile(lambda _: hits.total() + len(findings) < faults, itertools.count()):
        trial, states, fault = Trial(folder / str(number), cluster), [], None
        try:
            with trial.small_disk():
                while states != DONE:
                    fault = next(planned) if hits.total() < faults else None
                    after_start, share = rng.random() < 0.8, 1 - states.count("completed") / 2
                    delay = rng.uniform(0, (ended - started) * share * 0.8 if after_start else started)
                    hit, states = trial.disturbed(fault, delay, after_start, random.Random(rng.random()))
                    assert hit or states == DONE, "it failed by itself"
                    hits[fault] += bool(hit)
                    moment = f"{'start' if after_start else 'launch'}+{delay:.1f} s"
                    say(f"sweep {number:<3} {fault if hit else 'no fault':19} {moment:14} {states}")
                for job, expected in zip(trial.jobs(), reference, strict=True):
                    assert job["result"] == expected["result"] and same_bits(job, expected), "other weights"
            shutil.rmtree(trial.project.path)
        except (AssertionError, OSError, subprocess.SubprocessError) as finding:
            findings.append(f"{fault}, in {trial.project.path}: {finding!r:.2000}")
            say("FINDING", findings[-1])
            with contextlib.suppress(AssertionError):
                trial.project.close()
    return hits, findings


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", action="store_true")
    options = parser.parse_args()
    if options.cluster and "TEST_CLUSTER" not in os.environ:
        parser.error("--cluster cancels jobs and kills nodes, so it runs only under tests/cluster/with-lab")
    sys.stdout.reconfigure(line_buffering=True)
    hits, findings = campaign(Path(tempfile.mkdtemp(prefix="campaign-")), options.faults, options.seed, options.cluster)
    print(f"{hits.total()} faults, {len(findings)} findings", *findings, sep="\n")
    sys.exit(bool(findings))
