"""The fault campaign of held allocations: two sweeps share one, on the stand-in for NFS, under one fault after another.

Whatever has ended is held, launched or resumed again, until both are complete. No job may run twice at once or complete
twice, no two may share a GPU, and nothing may be left of the allocation.

    tests/cluster/with-lab python tests/held_storm.py --faults 40 [--seed N]
"""

import contextlib
import functools
import os
import random
import shutil
import signal
import subprocess
import tempfile
import time
import traceback
from collections import Counter
from pathlib import Path

import nfs
import psutil
from harness import Project, lab, slurm, wait_for
from programs.chain import link
from storm import abandon, main, print_summary

from orchestrate.runs import status
from orchestrate.runs.folder import RunFolder

SWEEPS = {"wide": ["--nodes=2", "-n2", "+n=range(2)"], "narrow": ["-n1", "+n=range(100,106)"]}
STEPS = 12
# Each fault has its weight, and the ends other than `completed` that it may give a job: a state, or a failure's kind.
FAULTS = {
    "SIGKILL launch": (4, {"cancelled", "stopped"}),
    "SIGKILL early launch": (3, {"cancelled", "stopped"}),
    "SIGKILL rank": (2, set()),
    "SIGKILL guard": (2, set()),
    "SIGKILL supervisor": (2, {"lost"}),
    "SIGKILL keeper": (2, {"lost", "cancelled", "stopped"}),
    "SIGKILL queue": (1, {"lost", "cancelled", "stopped"}),
    "dead node": (1, {"lost", "scheduler", "cancelled", "stopped"}),
    "preemption": (2, {"cancelled", "stopped"}),
    "cancel": (1, {"cancelled", "stopped"}),
}
HOLDS_ITS_GPU = """
    gpu = Path(cfg.locks, os.uname().nodename + os.environ["ORCHESTRATE_GPUS"]).open("w")
    try:
        fcntl.flock(gpu, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        Path(cfg.locks, "twice").write_text(f"job {cfg.n} has shared a GPU")
"""


class HeldStorm:
    def __init__(self, folder, rng, say=print):
        self.project = Project(folder / "project")
        self.locks = folder / "locks"
        self.rng = rng
        self.say = say
        self.hits = []
        self.locks.mkdir()
        program = self.project.path / self.project.copy("chain.py")
        program.write_text(program.read_text().replace("    saved = Path(", HOLDS_ITS_GPU + "    saved = Path("))

    def weather(self, most_faults, names=tuple(FAULTS)):
        with nfs.shared(self.project.path):
            left = set(SWEEPS)
            while left:
                before = len(self.hits)
                self._hold()
                launches = {name: self._launch(name) for name in sorted(left)}
                if len(self.hits) < most_faults:
                    self._hit(self.rng.choices(names, [FAULTS[name][0] for name in names])[0], launches)
                for name, launch in launches.items():
                    assert "Traceback" not in launch.ends(None, timeout=300).err, launch.err
                    was_refused = "takes no launches" in launch.err  # Slurm has yet to notice that the hold has ended.
                    if not was_refused and self._is_complete(name, self.hits[before:]):
                        left.remove(name)
            self.project.run("cancel", "dev")
            self._check_nothing_is_left()
            for name in SWEEPS:
                self._check_results(name)

    def race_the_idle_timer(self, times):
        """A launch comes at about the moment at which the hold is given back. It runs once, or not at all."""
        outcomes = Counter()
        with nfs.shared(self.project.path):
            for number in range(times):
                self.project.run("hold", "--name=dev", "hydra.launcher.idle_min=0.07")
                time.sleep(self.rng.uniform(1, 4.2))
                folder = f"raced-{number}"
                launch = self.project.start(*self._command(folder), "+n=0", "+steps=1").ends(None)
                assert "Traceback" not in launch.err, launch.err
                assert launch.returncode in (0, 2), launch.err
                jobs = self.project.jobs(self.project.path / folder) if launch.returncode == 0 else []
                assert [(job["state"], job["attempts"]) for job in jobs] == [("completed", 1)] * len(jobs)
                assert jobs or not list(self.project.path.glob(f"{folder}/0/*.json")), "it was refused, and has run"
                outcomes["ran" if jobs else "refused"] += 1
                self._check_nothing_is_left()
                self.hits.append("idle timer")
        self.say(f"{times} launches raced the idle timer: {dict(outcomes)}")
        return outcomes

    def _hold(self):
        if "RUNNING" not in slurm("squeue", "-h", "--name=dev", "-o%T"):
            wait_for(lambda: not slurm("squeue", "-h"), "the last hold to end")
            self.project.run("hold", "--name=dev", "--nodes=2", "-n3")

    def _command(self, folder):
        keys = [f"hydra.launcher.{key}" for key in ("max_restarts=3", "stop_grace_s=5")]
        return ["--in=dev", "--app=chain.py", f"+locks={self.locks}", f"hydra.sweep.dir={folder}", *keys]

    def _launch(self, name):
        if self._statuses(name):
            return self.project.start("resume", name, "--in=dev")
        return self.project.start(*self._command(name), *SWEEPS[name], f"+steps={STEPS}")

    def _statuses(self, name):
        run = RunFolder(self.project.path / name)
        is_there = name in os.listdir(self.project.path) and run.meta.name in os.listdir(run.path)
        is_there = is_there and "run.json" in os.listdir(run.meta)
        return list(status.read_all(run).values()) if is_there else []

    def _running(self, launches):
        """Return the running jobs, or a list of None once there will be none."""
        running = [each for name in launches for each in self._statuses(name) if each.is_running]
        running = [each for each in running if each.attempt.supervisor.alive() and each.attempts[-1].placements()]
        return running or ([None] if all(each.poll() is not None for each in launches.values()) else [])

    def _hit(self, fault, launches):
        if fault == "SIGKILL early launch":
            time.sleep(self.rng.uniform(0.3, 3))
            victim = place = None
        else:
            time.sleep(self.rng.uniform(2, 9))
            victim = self.rng.choice(wait_for(lambda: self._running(launches), "a job to run"))
            if victim is None:
                return
            place = self.rng.choice(list(victim.attempts[-1].placements().values()))
        if fault.endswith("launch"):
            self.rng.choice(list(launches.values())).kill()
        elif fault == "preemption":
            slurm("sbatch", "-p", "high", f"--nodelist={place.host}", "--exclusive", "-o", os.devnull, "--wrap=true")
        elif fault == "dead node":
            lab("crash", place.host)
            time.sleep(self.rng.uniform(1, 30))
            lab("revive", place.host)
        elif fault == "cancel":
            self.project.run("cancel", "dev")
        elif not self._kill(fault.split()[1], victim, place):
            return
        self.hits.append(fault)
        self.say(f"{fault:21} {place.host if place else ''}")

    def _kill(self, role, victim, place):
        with contextlib.suppress(psutil.Error, StopIteration):
            guard = psutil.Process(place.pid).parent()
            pids = {"rank": place.pid, "guard": guard.pid, "supervisor": victim.attempt.supervisor.pid}
            pids |= {"keeper": guard.parent().ppid(), "queue": victim.job.owner.pid}
            next(each for each in self.project.processes() if each.pid == pids[role]).send_signal(signal.SIGKILL)
            return True
        return False

    def _is_complete(self, name, hits):
        if not self._statuses(name):
            return False
        self.project.run("wait", name, code=None)
        assert not (self.locks / "twice").exists(), (self.locks / "twice").read_text()
        jobs = self.project.jobs(self.project.path / name)
        ends = {job["failure"]["kind"] if job["failure"] else job["state"] for job in jobs} - {"completed"}
        assert ends <= set().union(*(FAULTS[fault][1] for fault in hits)), f"{hits} do not explain {ends} in {name}"
        return not ends

    def _check_nothing_is_left(self):
        wait_for(lambda: not slurm("squeue", "-h"), "Slurm's queue to empty")
        self.project.is_left_clean(30)

    def _check_results(self, name):
        attempts = RunFolder(self.project.path / name).attempts()
        for job in self.project.jobs(self.project.path / name):
            start = int(next(each for each in job["overrides"] if each.startswith("+n=")).removeprefix("+n="))
            assert job["result"] == functools.reduce(link, range(STEPS), start), job
            verdicts = [each.own_verdict() for each in attempts[job["number"]]]
            assert [bool(each and each.state == "completed") for each in verdicts].count(True) == 1, verdicts


def campaign(folder, faults, seed, names):
    """One fault in five is a race with the idle timer."""
    rng = random.Random(seed)
    tally = Counter()
    findings = []
    while (left := faults - tally.total() - len(findings)) > 0:
        place = Path(tempfile.mkdtemp(dir=folder))
        storm = HeldStorm(place, rng)
        try:
            if tally or names:
                storm.weather(left, names or tuple(FAULTS))
            else:
                storm.race_the_idle_timer(max(1, faults // 5))
            shutil.rmtree(place)
        except (AssertionError, OSError, subprocess.SubprocessError):
            findings.append(f"in {storm.project.path}: {traceback.format_exc()[-2000:]}")
            abandon(storm.project, findings[-1])
        tally.update(storm.hits)
    print_summary(tally, findings)
    return findings


if __name__ == "__main__":
    main(campaign, __doc__, "held-storm-", "--only", FAULTS)
