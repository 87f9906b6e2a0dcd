"""`watch` on 1,000 jobs in a terminal, and how true a job's time left is.

python benchmarks/watching.py screen                         # a sweep on this machine, and one that is all running
ARRAY_SIZE=1001 tests/cluster/with-lab python benchmarks/watching.py slurm
python benchmarks/watching.py time-left
"""

import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path

import psutil

import orchestrate
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Attempt

HERE = Path(__file__).resolve().parent
sys.path.append(str(HERE.parent / "tests"))
from terminal import END, Terminal  # noqa: E402

COMMAND = [sys.executable, str(HERE.parent / "launch.py")]
STEADY = HERE / "programs" / "steady.py"
JOBS = 1000
AT_ONCE = 8
IDLE_S = 30
STEPS = 400


def command(*words):
    return subprocess.run([*COMMAND, *map(str, words)], capture_output=True, text=True, check=True).stdout


def sweep(*flags):
    """Launch a sweep whose jobs log ten times a second, and return it once some of them do."""
    gpus = {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(AT_ONCE)))}  # Stand-ins, so that the cores are no limit.
    words = ["--detach", "--script", STEADY, f"+seed=range({JOBS})", "hydra.launcher.gpus_per_node=1", "-n", "1"]
    launch = [*COMMAND, *flags, *map(str, words), "--", "logs", "100000"]
    folder = subprocess.run(launch, env=os.environ | gpus, capture_output=True, text=True, check=True).stdout.strip()
    run = orchestrate.Run(folder)
    while sum(bool(job.metrics) for job in run.jobs) < AT_ONCE:
        time.sleep(2)
    return run


def all_running(live):
    """Return a copy of the run in which each job has the records of the first. No machine here could run them all."""
    run = RunFolder(shutil.copytree(live.dir, "all-running"))
    first = run.attempt(0, 0)
    for number in range(AT_ONCE, JOBS):
        folder = run.attempt(number, 0)
        shutil.copytree(first.path, folder.path)
        files.write(folder.record, replace(files.read(Attempt, first.record), dir=str(number)))
        shutil.copytree(run.metrics(0), run.metrics(number), dirs_exist_ok=True)
    return run.path


def measure(title, folder, env=os.environ):
    firsts = []
    for _ in range(3):
        began = time.monotonic()
        with Terminal([*COMMAND, "watch", folder], ".", env) as terminal:
            terminal.shows("+seed=0", "loss")
            firsts.append((time.monotonic() - began, sum(psutil.Process(terminal.process.pid).cpu_times()[:4])))
    with Terminal([*COMMAND, "watch", folder], ".", env) as terminal:
        terminal.shows("+seed=0", "└ step")
        idle(terminal, 3)
        process = psutil.Process(terminal.process.pid)
        before = sum(process.cpu_times()[:4])
        idle(terminal, IDLE_S)
        share = (sum(process.cpu_times()[:4]) - before) / IDLE_S
        began = time.monotonic()
        terminal.press(END)
        terminal.shows(f"+seed={JOBS - 1}")
        key_s = time.monotonic() - began
    first_s, cpu_s = statistics.median(firsts)
    print(f"{title}: first screen {first_s:.2f} s ({cpu_s:.2f} s of CPU), idle {share:.1%}, a key {key_s:.2f} s")


def idle(terminal, seconds):
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        terminal.read(0.5)


def screen():
    run = sweep("-l")
    try:
        measure(f"{AT_ONCE} jobs run and the rest wait", run.dir)
        measure("all jobs are on record as running", all_running(run))
    finally:
        run.cancel().wait()


def slurm():
    run = sweep("-g")
    Path("bin").mkdir()
    Path("bin/squeue").write_text(f'#!/bin/sh\necho >>{os.getcwd()}/calls\nexec {shutil.which("squeue")} "$@"\n')
    Path("bin/squeue").chmod(0o755)
    try:
        measure("on Slurm", run.dir, os.environ | {"PATH": f"{os.getcwd()}/bin:{os.environ['PATH']}"})
        print(f"{len(Path('calls').read_text())} calls of squeue, in three short starts and one of {IDLE_S + 3} s")
    finally:
        run.cancel().wait()


def time_left():
    """Each job is cancelled after four tenths of its steps, and resumed."""
    for kind in ("tqdm", "lightning", "trainer"):
        folder = command("-l", "-n", 1, "--detach", "--script", STEADY, "--", kind, STEPS).strip()
        run = orchestrate.Run(folder)
        before = _readings(run, until_step=STEPS * 4 // 10)
        run.cancel().wait().resume()
        after = _readings(run, until_step=STEPS)
        run.wait()
        steps = [json.loads(line) for line in Path(run.dir, "0", "steps.jsonl").read_text().splitlines()]
        first_attempt = [each["time"] for each in steps if each["attempt"] == 0]
        # The first attempt would have ended so much later, had it gone on at the pace of its whole length.
        pace_s = (first_attempt[-1] - first_attempt[0]) / (len(first_attempt) - 1)
        ends = [first_attempt[-1] + pace_s * (STEPS - len(first_attempt)), steps[-1]["time"]]
        for title, readings, end in zip(("at first", "after the resume"), (before, after), ends, strict=True):
            errors = [abs(left / (end - when) - 1) for when, left in readings if left and end - when > 2]
            unknown = sum(not left for when, left in readings if end - when > 2)
            print(f"{kind}, {title}: worst error {max(errors):.1%} in {len(errors)} readings; {unknown} were null")


def _readings(run, until_step):
    """Return times with the seconds left, from a tenth of the steps on."""
    readings = []
    while True:
        (job,) = run.jobs
        step = job.progress["step"] if job.progress and job.state == "running" else 0
        if step >= until_step or job.state not in ("pending", "running"):
            return readings
        if step >= STEPS / 10:
            readings.append((time.time(), job.progress["seconds_left"]))
        time.sleep(0.2)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        os.chdir(directory)
        os.environ["XDG_STATE_HOME"] = f"{directory}/state"
        {"screen": screen, "slurm": slurm, "time-left": time_left}[sys.argv[1]]()
