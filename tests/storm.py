"""The cluster's fault campaign: sweeps of a light program on the stand-in for NFS, under one fault after another.

A sweep is resumed, into the next faults, until it is complete. No job may run twice at once or complete twice, each
must have the result of an undisturbed run, and only a fault that explains it may end a job in another way.

    tests/cluster/with-lab python tests/storm.py --faults 75 [--seed N] [--kind packed]
"""

import argparse
import contextlib
import functools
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

import nfs
import psutil
from harness import Project, lab, slurm, wait_for
from programs.chain import link

from orchestrate.runs import status
from orchestrate.runs.folder import RunFolder

ALWAYS = ["max_restarts=99", "stop_grace_s=5", "gpus_per_node=2"]
KINDS = {
    "packed": ["pack=4", "array_parallelism=8", "tasks_per_node=1", "gpus_per_node=1"],
    "packed, two ranks": ["pack=2", "array_parallelism=6", "tasks_per_node=2"],
    "two nodes": ["nodes=2", "tasks_per_node=2", "array_parallelism=2"],
    "two nodes, warm": ["nodes=2", "tasks_per_node=2", "array_parallelism=1"],
}
# Each fault has its weight, and the ends other than `completed` that it may give a job: a state, or a failure's kind.
FAULTS = {
    "preemption": (4, set()),
    "dead node": (2, set()),
    "controller restart": (1, set()),
    "SIGKILL rank": (3, set()),
    "SIGKILL guard": (1, set()),
    "SIGKILL supervisor": (1, {"lost", "scheduler"}),
    "scancel": (2, {"cancelled"}),
    "cancel": (2, {"cancelled"}),
}


class Storm:
    def __init__(self, folder, kind, jobs, steps, rng, say=print):
        self.project = Project(folder / "project")
        self.kind = kind
        self.size = jobs
        self.steps = steps
        self.run = RunFolder(self.project.path / "run")
        self.locks = folder / "locks"
        self.rng = rng
        self.say = say
        self.hits = []
        self.locks.mkdir()
        program = self.project.path / self.project.copy("chain.py")
        if "warm" in kind:
            program.write_text(program.read_text().replace("import hydra\n", "import hydra\nimport torch\n"))

    def weather(self, most_faults, names=tuple(FAULTS)):
        keys = [f"hydra.launcher.{key}" for key in (*ALWAYS, *KINDS[self.kind])]
        command = ["-g", "--app=chain.py", f"+n=range({self.size})", f"+steps={self.steps}", f"+locks={self.locks}"]
        command += [*keys, "hydra.sweep.dir=run"]
        with nfs.shared(self.project.path):
            while True:
                launch = self.project.start(*command)
                before = len(self.hits)
                launch.shows("Slurm job", timeout=600)
                while len(self.hits) < most_faults and self._lasts(launch, self.rng.uniform(1, 9)):
                    self._hit(self.rng.choices(names, [FAULTS[name][0] for name in names])[0])
                if self._check(launch.ends(None, timeout=900), self.hits[before:]):
                    return self._check_results()
                command = ["resume", "run"]

    def _lasts(self, launch, seconds):
        with contextlib.suppress(subprocess.TimeoutExpired):
            launch.wait(seconds)
        return launch.poll() is None

    def _hit(self, fault):
        """A fault counts only if there was a job for it to hit."""
        running = [each for each in status.read_all(self.run).values() if each.is_running]
        running = [each for each in running if each.attempt.supervisor.alive() and each.attempts[-1].placements()]
        if not running:
            return
        victim = self.rng.choice(running)
        place = self.rng.choice(list(victim.attempts[-1].placements().values()))
        if fault == "preemption":
            where = self.rng.choice(["-N2", f"--nodelist={place.host}"])
            slurm("sbatch", "-p", "high", where, "--exclusive", "-o", "/dev/null", "--wrap", "true")
        elif fault == "dead node":
            lab("crash", place.host)
            time.sleep(self.rng.uniform(1, 30))
            lab("revive", place.host)
        elif fault == "controller restart":  # A killed one drains nodes by itself: see docs/reference/testing.md.
            slurm("scontrol", "shutdown", "slurmctld")
            time.sleep(self.rng.uniform(2, 20))
            lab("revive", "head")
        elif fault == "scancel":
            subprocess.run(["scancel", "--quiet", victim.attempt.handle or victim.attempt.id], check=False)
        elif fault == "cancel":
            self.project.run("cancel", "run", f"--job={victim.job.number},{self.rng.randrange(self.size)}")
        elif not self._kill(fault.split()[1], place.pid, victim.attempt.supervisor.pid):
            return
        self.hits.append(fault)
        self.say(f"{self.kind:18} {fault:19} job {victim.job.number} on {place.host}")

    def _kill(self, role, rank, supervisor):
        with contextlib.suppress(psutil.Error):
            pid = {"rank": rank, "guard": psutil.Process(rank).ppid(), "supervisor": supervisor}[role]
            for process in self.project.processes():
                if process.pid == pid:
                    process.send_signal(signal.SIGKILL)
                    return True
        return False

    def _check(self, launch, hits):
        """Return whether the sweep is complete."""
        assert "Traceback" not in launch.err, launch.err
        wait_for(lambda: not slurm("squeue", "-h"), "Slurm's queue to empty")
        self.project.is_left_clean(30)
        assert not (self.locks / "twice").exists(), (self.locks / "twice").read_text()
        jobs = self.project.jobs(self.run.path)
        ends = {job["failure"]["kind"] if job["failure"] else job["state"] for job in jobs} - {"completed"}
        assert ends <= set().union(*(FAULTS[fault][1] for fault in hits)), f"{hits} do not explain {ends}"
        assert len(jobs) == self.size and launch.returncode == bool(ends), f"exit {launch.returncode} with {ends}"
        return not ends

    def _check_results(self):
        attempts = self.run.attempts()
        for job in self.project.jobs(self.run.path):
            assert job["result"] == functools.reduce(link, range(self.steps), job["number"]), job
            verdicts = [each.own_verdict() for each in attempts[job["number"]]]
            assert [bool(each and each.state == "completed") for each in verdicts].count(True) == 1, verdicts
        return self


def abandon(project, finding):
    """Clear the cluster for the next storm. The project's folder stays, as evidence."""
    print("FINDING", finding)
    subprocess.run(["scancel", "--me"], check=False)
    with contextlib.suppress(AssertionError):
        project.close()


def print_summary(tally, findings):
    print(*(f"{count:4} {name}" for name, count in sorted(tally.items())), sep="\n")
    print(f"{tally.total()} faults, {len(findings)} findings", *findings, sep="\n")


def campaign(folder, faults, seed, kinds):
    rng = random.Random(seed)
    tally = Counter()
    findings = []
    for number, kind in enumerate(itertools.cycle(kinds or KINDS)):
        if (left := faults - tally.total() - len(findings)) <= 0:
            break
        (folder / str(number)).mkdir()
        storm = Storm(folder / str(number), kind, 16 if "packed" in kind else 3, 60, rng)
        try:
            storm.weather(left)
            shutil.rmtree(folder / str(number))
        except (AssertionError, OSError, subprocess.SubprocessError) as finding:
            findings.append(f"{kind}, in {storm.project.path}: {finding!r:.2000}")
            abandon(storm.project, findings[-1])
        tally.update(f"{kind}: {fault}" for fault in storm.hits)
    print_summary(tally, findings)
    return findings


def main(campaign, description, prefix, flag, choices):
    """Run a campaign from the command line. `flag` narrows it to some of the `choices`."""
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument(flag, dest="chosen", action="append", choices=choices)
    options = parser.parse_args()
    if "TEST_CLUSTER" not in os.environ:
        parser.error("it cancels jobs and kills nodes, so it runs only under tests/cluster/with-lab")
    sys.stdout.reconfigure(line_buffering=True)
    place = Path(tempfile.mkdtemp(prefix=prefix))
    if campaign(place, options.faults, options.seed, options.chosen):
        sys.exit(1)
    shutil.rmtree(place)


if __name__ == "__main__":
    main(campaign, __doc__, "storm-", "--kind", KINDS)
