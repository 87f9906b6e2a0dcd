"""Tunes the built-in task on Fashion-MNIST with `--search`, and with hydra-optuna-sweeper on our own launcher.

    python benchmarks/search.py [SEED ...]

Both have the same space, slots and seed. The sweeper runs its trials first, and the search then gets as much time.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import orchestrate
from orchestrate.runs.folder import RunFolder

SLOTS = 2
TRIALS = 20
LAUNCH = [sys.executable, str(Path(__file__).resolve().parent.parent / "launch.py"), "-l", "-n1"]
LAUNCH += ["data=fashion_mnist", "data.workers=0", "data.batch_size=512", "task.epochs=6"]
LAUNCH += ["optimizer.lr=tag(log,interval(1e-5,0.3))", "model.dropout=interval(0,0.7)"]
LAUNCH += [f"hydra.launcher.array_parallelism={SLOTS}"]


def measure(folder, command, limit=None, **env):
    """Return the time taken, when each accuracy was reached, and the share of the time for which slots were busy."""
    began = time.time()
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([*command, f"hydra.sweep.dir={folder}"], env=os.environ | env, **quiet) as process:
        try:
            assert process.wait(limit) == 0, command
        except subprocess.TimeoutExpired:
            process.terminate()
    took = time.time() - began
    attempts = [each for job in RunFolder(folder).attempts().values() for each in job]
    spans = [(each.read().started, each.verdict().time) for each in attempts if each.read()]
    busy = sum(end - start for start, end in spans) / SLOTS / (max(end for _, end in spans) - min(spans)[0])
    completed = [job for job in orchestrate.Run(folder).jobs if job.state == "completed"]
    reached = sorted((spans[job.number][1] - began, job.result) for job in completed if job.number < len(spans))
    return took, reached, busy, len(spans)


def compare(folder, seed):
    sweeper = ["hydra/sweeper=optuna", "hydra.sweeper.direction=maximize", f"hydra.sweeper.sampler.seed={seed}"]
    sweeper += [f"hydra.sweeper.n_trials={TRIALS}", f"hydra.sweeper.n_jobs={SLOTS}"]
    its_time, its, its_busy, _ = measure(folder / f"peer-{seed}", LAUNCH + sweeper, PYTHONPATH=f"{sys.prefix}/sweeper")
    its_best_at, its_best = max(its, key=lambda pair: pair[1])
    search = ["--search=200", "--maximize=val_accuracy", f"--search-seed={seed}"]
    _, ours, busy, count = measure(folder / f"ours-{seed}", LAUNCH + search, limit=its_time)
    times = (f"after {at:.0f} s, {at / its_time:.2f} of its time" for at, value in ours if value >= its_best)
    level = next(times, "never")
    print(f"seed {seed}: the sweeper took {its_time:.0f} s, {its_busy:.0%} busy")
    print(f"  it had its best, {its_best:.4f}, after {its_best_at:.0f} s")
    by_half = max((value for at, value in ours if at <= its_time / 2), default=0)
    print(f"  the search reached that {level}; it had {by_half:.4f} at half that time")
    print(f"  and {max(value for _, value in ours):.4f} at the end, from {count} trials, {busy:.0%} busy", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ.update(XDG_STATE_HOME=temporary, CUDA_VISIBLE_DEVICES="")
        for word in sys.argv[1:] or ["0", "1", "2"]:
            compare(Path(temporary), int(word))
