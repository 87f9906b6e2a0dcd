"""The campaign's sweeps: how each kind is started and carried on, and what must hold after every command."""

import fcntl
import re
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

import faults
import psutil
import torch
from harness import Project, slurm, stand_in_gpus, wait_for
from service_jobs import SERVER, service
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save

from orchestrate.backends import control
from orchestrate.console import report
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder

TASK = ["task.epochs=3", "task.checkpoint_every=10", "model.dropout=0.1", "data.train.shift=1", "data.workers=1"]
TASK += ["hydra.launcher.stop_grace_s=4", "hydra.launcher.max_restarts=5", "hydra.launcher.array_parallelism=1"]
LOCAL = ["-l", "-n2", "hydra.launcher.stall_kill_s=4"]
CLUSTER = ["-g", "--nodes=2", "-n1", "hydra.launcher.stall_kill_s=60"]
KINDS = {
    "plain": [],
    "sharded": ["task.parallel=fsdp", "hydra.launcher.start_method=forkserver"],
    "replaced workers": ["data.train._target_=deadlocking.Digits", "hydra.launcher.start_method=auto"],
    "into": [],  # It begins with half of the jobs, and is carried on by `--into` with all.
    "search": ["--maximize=val_accuracy", "--pruner=none"],
    "services": [
        "data.train._target_=served_digits.Digits",
        "+data.train.services=['${service:near}','${service:far}']",
        *service("near", f"{SERVER} plain; exit", gpus=1, ready_timeout_s=60),
        *service("far", f"{SERVER} daemon", nodes=1, ready_timeout_s=60),
    ],
}


@dataclass
class State:
    jobs: list
    attempts: set
    lines: Counter


class Sweep:
    """One sweep, from its launch to its completion."""

    def __init__(self, folder, kind, cluster):
        self.project = Project(folder)
        self.kind = kind
        self.cluster = cluster
        self.size = 2 if cluster else 6
        self.disk = folder / "disk"
        self.temporary = folder / "tmp"
        self.run = RunFolder(folder / "disk/run")
        self.disk.mkdir()
        self.temporary.mkdir()
        self.project.copy("deadlocking.py", "served_digits.py", "server.py", "client.py")
        self.project.env |= stand_in_gpus(3) | {"TMPDIR": str(self.temporary), "PYTHONPATH": ""}
        self.has_told_the_study = kind != "search"

    def start(self):
        """A fault before submission leaves nothing to resume, and the first command is simply given again."""
        command = [*(CLUSTER if self.cluster else LOCAL), *TASK, *KINDS[self.kind]]
        if self.cluster and self.kind == "services":  # The second node is the service's.
            command = ["-g", "-n2", *command[3:]]
        seeds = "seed=" + ",".join(map(str, range(self.size)))
        if self.jobs():
            again = [*command, seeds, "--into"] if self.kind == "into" else ["resume"]
            return self.project.start(*again, self.run.path)
        own = {"into": [f"seed=range({self.size // 2})"], "search": [seeds, f"--search={self.size}"]}
        return self.project.start(*command, *own.get(self.kind, [seeds]), "hydra.sweep.dir=disk/run")

    def undisturbed(self):
        began = time.monotonic()
        launch = self.start()
        launch.shows(": rank")
        self.start_up_s = time.monotonic() - began
        launch.ends()
        self.job_s = (time.monotonic() - began - self.start_up_s) / self.size
        return self

    def jobs(self):
        return report.rows(self.run) if self.run.record.exists() else []

    def is_complete(self):
        return [job["state"] for job in self.jobs()] == ["completed"] * self.size and self.has_told_the_study

    def ended_attempts(self):
        return sum(bool(each.verdict()) for attempts in self.run.attempts().values() for each in attempts)

    def is_restarting(self):
        """Return whether an attempt has failed, and the next has not yet got to its end."""
        verdicts = [[each.verdict() for each in attempts] for attempts in self.run.attempts().values()]
        return any((len(found) > 1 and not found[-1]) or (found[-1] and found[-1].again) for found in verdicts)

    def state(self):
        attempts = set(self.run.attempt_names())
        statuses = control.survey(self.run) if self.run.record.exists() else []
        for each in statuses:  # On a full disk, a job's end is recorded only by the next command.
            if each.is_unrecorded and not each.is_running:
                attempts.add(f"{each.job.number}.{each.next_attempt}")
        return State(self.jobs(), attempts, self.logged())

    def logged(self):
        """Return the lines of the ranks' stdout, as the console labels them."""
        return Counter(
            f"[job {path.parent.stem} rank {path.stem[4:]}] {line}"
            for path in self.run.meta.glob("attempts/*/rank*.out")
            for line in re.findall(r"((?:epoch|saved|resuming) [^\r\n]*)\n", path.read_bytes().decode())
        )

    def check(self, launch, hits, before):
        self.check_nothing_is_left()
        faults.free_the_disk(self.run)
        after = self.state()
        self.check_status(launch, hits, before, after)
        for attempt in map(self.run.attempt_named, after.attempts - before.attempts):
            if verdict := attempt.verdict():
                assert faults.explain(hits, attempt, verdict), f"{hits} do not explain {attempt.path.name}: {verdict}"
        if not any(hit.fault == "SIGKILL console" for hit in hits):
            shown = re.sub(r"(?m)^\[rank", "[job 0 rank", launch.out)  # A lone job's label has no number.
            unshown = after.lines - before.lines - Counter(shown.splitlines())
            assert not unshown, f"logged, but not shown: {unshown}"

    def check_nothing_is_left(self):
        if self.cluster:
            wait_for(lambda: not slurm("squeue", "-h"), "Slurm's queue to empty")
        self.project.is_left_clean(15)
        for lease in (self.project.path / ".leases").glob("*"):
            with lease.open() as file:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        owners = {int(path.name.split("_")[1]): path for path in Path("/dev/shm").glob("torch_*")}
        orphans = [path for pid, path in owners.items() if not psutil.pid_exists(pid)]
        wait_for(lambda: not any(path.exists() for path in orphans), f"{orphans} to go", 5)  # Others may be running.
        left = [path.name for path in self.temporary.iterdir() if not path.name.startswith("torchinductor")]
        assert self.cluster or not left, f"left in TMPDIR: {left}"  # Nothing can clear up a dead node.

    def check_status(self, launch, hits, before, after):
        states = [job["state"] for job in after.jobs]
        assert not {"pending", "running", "unknown"} & set(states), states
        sizes = {"search": range(self.size + 1), "into": (0, self.size // 2, self.size)}.get(self.kind, (0, self.size))
        assert len(states) in sizes, states
        is_done = set(states) == {"completed"} and (self.kind != "search" or len(states) == self.size)
        assert launch.returncode != 0 or is_done, f"it claims success: {states}"
        assert launch.returncode != 1 or not is_done, f"it claims failure: {launch.err}"
        assert hits or launch.returncode == 0, f"it failed by itself: {launch.err}"
        assert not any(line.startswith("Traceback") for line in launch.err.splitlines()), launch.err
        assert all(job in after.jobs for job in before.jobs if job["state"] == "completed"), "a result has changed"
        self.has_told_the_study |= launch.returncode == 0

    def check_equals(self, reference):
        expected = {_seed(job): reference.outcome(job) for job in reference.jobs()}
        for job in self.jobs():
            assert self.outcome(job) == expected[_seed(job)], f"job {job['number']} has other lines, metrics or weights"
        assert self.kind == "search" or sorted(map(_seed, self.jobs())) == sorted(expected)
        assert self.kind != "replaced workers" or list(self.project.path.glob("deadlocked-*"))

    def outcome(self, job):
        own = f"[job {job['number']} "
        lines = {re.sub(r"  loss \S+", "", line.removeprefix(own)) for line in self.logged() if line.startswith(own)}
        scores = dict(metrics.points(self.run.metrics(job["number"]), "val_loss"))
        return job["result"], {line for line in lines if "] epoch" in line}, scores, self.weights(job)

    def weights(self, job):
        content = torch.load(path := max(Path(job["dir"]).glob("checkpoints/step-*.pt")))
        tensors = content["parts"]["model"]
        if self.kind == "sharded":
            dcp_to_torch_save(path.parent / content["shards"], self.project.path / "whole.pt")
            tensors = torch.load(self.project.path / "whole.pt")
        return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def _seed(job):
    return next(override for override in job["overrides"] if override.startswith("seed="))
