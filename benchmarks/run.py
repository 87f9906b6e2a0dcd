"""Runs Orchestrate and its peer in turn on the same programs, and prints medians and ratios.

python benchmarks/run.py [--repeats N] [NAME ...]
"""

import argparse
import contextlib
import itertools
import json
import os
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).resolve().parent.parent
OURS = [sys.executable, str(ROOT / "launch.py")]
FORK = "hydra.launcher.start_method=fork"
SERVER = "hydra.launcher.start_method=forkserver"
COLD = "hydra.launcher.warm_start=false"
OPENINGS = {
    "torch first": "import torch",
    "a variable": "import os\nos.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'",
    "sys.path": "import os, sys\nsys.path.insert(0, os.path.dirname(os.path.dirname(__file__)))",
    "Lightning": "import lightning",
    "the Trainer": "from transformers import Trainer",
}
FRACTIONS = itertools.count(0, 0.618)  # Modulo 1, any run of these is evenly spread.
BENCHMARKS = {}


def benchmark(function):
    """It returns, for each row, our figure and the peer's."""
    BENCHMARKS[function.__name__] = function
    return function


def torchrun(ranks, *args):
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *local, *args]


def run(command, code=0, **env):
    done = subprocess.run(command, capture_output=True, errors="replace", env=os.environ | env)
    assert done.returncode == code, done.stderr[-2000:]
    return done.stdout


def seconds(command, code=0):
    began = time.perf_counter()
    run(command, code)
    return time.perf_counter() - began


def figures(command, code=0, **env):
    return [float(word) for word in re.search(r"figures ([\d. e-]+)", run(command, code, **env))[1].split()]


def megabytes_when_ready(command):
    """The total PSS of the command's processes."""
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while not os.path.exists("ready"):
            assert process.poll() is None, command
            time.sleep(0.1)
        time.sleep(1)
        total = sum(each.memory_full_info().pss for each in [process, *process.children(recursive=True)])
        os.unlink("ready")
    return total / 1e6


def seconds_and_peak(command):
    """And the launcher's own peak memory, in MB."""
    began = time.perf_counter()
    peak = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            with contextlib.suppress(OSError, TypeError):
                peak = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1])
            time.sleep(0.05)
    assert process.returncode == 0, command
    return time.perf_counter() - began, peak / 1e3


@benchmark
def short_job():
    return {
        f"short job, {n} ranks (s) / torchrun": (
            seconds([*OURS, "-l", f"-n{n}", "--app", "short_job.py"]),
            seconds(torchrun(n, "short_job.py")),
        )
        for n in (2, 8)
    }


def openings(backend, peers, before_each=lambda: None):
    """Four ranks, to the first step and from a fault to the next, for each way in which a script may begin."""

    def measure(command):
        before_each()
        return figures(command, BEGAN=str(time.time()))

    rows = {}
    for name, opening in OPENINGS.items():
        Path("opening.py").write_text(f"{opening}\n{Path('restarts.py').read_text()}")
        ours = measure([*OURS, backend, "-n4", "--script", "opening.py", "hydra.launcher.max_restarts=1"])
        for peer, started_by in peers.items():
            theirs = measure(started_by(torchrun(4, "--max-restarts=1", "opening.py")))
            first_steps, restarts = zip(ours, theirs, strict=True)
            rows[f"{backend} {name}: first step (s) / {peer}"] = first_steps
            rows[f"{backend} {name}: restart (s) / {peer}"] = restarts
    return rows


@benchmark
def local_openings():
    return openings("-l", {"torchrun": list})


def by_srun(command):
    return ["srun", "--cpus-per-task=4", *command]


def by_sbatch(command):
    """`sbatch --wait` would idle for seconds, after which a virtual machine may run the next command more slowly."""
    script = f"{shlex.join(by_srun(command))} >batch.part 2>&1; mv batch.part batch.out"
    submit = shlex.join(["sbatch", "--cpus-per-task=4", "--output=/dev/null", "--wrap", script])
    return ["sh", "-ec", f"{submit}; until [ -e batch.out ]; do sleep 0.2; done; cat batch.out; rm batch.out"]


@benchmark
def slurm_openings():
    """Slurm starts batch jobs at whole seconds, so the rounds begin at fractions of a second that are evenly spread."""
    fraction = next(FRACTIONS)
    peers = {"torchrun by sbatch": by_sbatch, "torchrun by srun": by_srun}
    return openings("-g", peers, before_each=lambda: time.sleep((fraction - time.time()) % 1))


@benchmark
def slurm_held():
    """Two nodes with two ranks each. The launch before has left torch loaded."""
    run([*OURS, "hold", "--name=bench", "--nodes=2", "-n2"])
    id = json.loads(run([*OURS, "status", "--json"]))["jobs"][0]["slurm_id"]
    Path("opening.py").write_text(f"{OPENINGS['a variable']}\n{Path('restarts.py').read_text()}")
    ours = [*OURS, "-g", "--in=bench", "--nodes=2", "-n2", "--script", "opening.py", "--", "no fault"]
    peer = ["srun", f"--jobid={id}", "--overlap", "--nodes=2", "--ntasks=2", "--ntasks-per-node=1", sys.executable]
    peer += ["-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=2", "--rdzv-backend=c10d"]
    peer += ["--rdzv-endpoint=node1:29400", "opening.py", "no fault"]
    try:
        commands = ours, ours, peer
        first, second, theirs = (
            figures(each, BEGAN=str(time.time()), GLOO_SOCKET_IFNAME="eth0")[0] for each in commands
        )
    finally:
        run([*OURS, "cancel", "bench"])
    return {
        "into a hold, first launch: first step (s) / srun torchrun": (first, theirs),
        "into a hold, second launch: first step (s) / srun torchrun": (second, theirs),
    }


@benchmark
def preloaded():
    """The memory of the process that holds the imports, which is the only child of the command."""
    rows = {}
    for name in ("torch first", "Lightning", "the Trainer"):
        Path("opening.py").write_text(f"{OPENINGS[name]}\nimport time, torch\nprint('up')\ntime.sleep(2)")
        command = [*OURS, "-l", "--script", "opening.py"]
        with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
            process.stdout.readline()
            memory = process.children()[0].memory_full_info()
        rows[f"the queue, {name}: its own (MB) / all its pages"] = memory.uss / 1e6, memory.rss / 1e6
    return rows


@benchmark
def cold():
    rows = {}
    for n in (2, 8):
        ours = [*OURS, "-l", f"-n{n}", "--script", "restarts.py", COLD, "hydra.launcher.max_restarts=1"]
        commands = ours, torchrun(n, "--max-restarts=1", "restarts.py")
        first_steps, restarts = zip(*(figures(command, BEGAN=str(time.time())) for command in commands), strict=True)
        rows[f"cold, {n} ranks: first step (s) / torchrun"] = first_steps
        rows[f"cold, {n} ranks: restart (s) / torchrun"] = restarts
        rows[f"cold, {n} ranks: short job (s) / torchrun"] = (
            seconds([*OURS, "-l", f"-n{n}", "--app", "short_job.py", COLD]),
            seconds(torchrun(n, "short_job.py")),
        )
    return rows


@benchmark
def plugin():
    ours = [sys.executable, "short_job.py", "-m", "hydra/launcher=orchestrate_local"]
    return {
        f"short job as a plugin, {n} ranks (s) / torchrun": (
            seconds([*ours, f"hydra.launcher.tasks_per_node={n}"]),
            seconds(torchrun(n, "short_job.py")),
        )
        for n in (2, 8)
    }


@benchmark
def sweep():
    points = ["+n=range(24)", "hydra.launcher.tasks_per_node=2"]
    stock = [sys.executable, "short_job.py", "-m", "hydra/launcher=submitit_local", "+stock=true", *points]
    ours = seconds([*OURS, "-l", "--app", "short_job.py", *points])
    return {"24 short jobs x 2 ranks (s) / submitit_local": (ours, seconds(stock))}


@benchmark
def lightning_sweep():
    stock = [sys.executable, "lightning_job.py", "-m", "hydra/launcher=submitit_local", "+n=range(24)"]
    ours = seconds([*OURS, "-l", "--app", "lightning_job.py", "+n=range(24)"])
    return {"24 short Lightning jobs (s) / submitit_local": (ours, seconds(stock))}


@benchmark
def slurm_sweep():
    points = ["+n=range(48)", "hydra.launcher.gpus_per_node=1", "hydra.launcher.array_parallelism=8"]
    ours = seconds([*OURS, "-g", "--app", "short_job.py", *points, "hydra.launcher.pack=4"])
    jobs = json.loads(run([*OURS, "status", "--json"]))["jobs"]
    assert len({job["slurm_id"] for job in jobs}) == 2
    stock = [sys.executable, "short_job.py", "-m", "hydra/launcher=submitit_slurm", "+stock=true", *points]
    return {"48 short one-GPU jobs on Slurm, packed (s) / submitit_slurm": (ours, seconds(stock))}


@benchmark
def slurm_faults():
    """Four ranks train for two minutes, counted from the command's start, and one is killed every 30 s."""

    def recovery_and_goodput(command):
        began = time.time()
        recovery_s, kept_s = figures(command, BEGAN=str(began), FAULT_S="30", TOTAL_S="120")
        return recovery_s, 100 * kept_s / (time.time() - began)

    ours = recovery_and_goodput([*OURS, "-g", "-n4", "--script", "recovers.py", "hydra.launcher.max_restarts=9"])
    peer = recovery_and_goodput(["srun", "--cpus-per-task=4", *torchrun(4, "--max-restarts=9", "recovers.py")])
    names = "on Slurm, from a fault to the next step (s) / torchrun", "goodput, a fault every 30 s (%) / torchrun"
    return dict(zip(names, zip(ours, peer, strict=True), strict=True))


@benchmark
def cancelling():
    Path("waits.py").write_text("import time\ntime.sleep(3600)\n")
    run([*OURS, "-l", "--detach", "--script", "waits.py", "+n=range(10000)", "--", "${n}"])
    return {"cancel of 10,000 waiting jobs (s) / 10 s": (seconds([*OURS, "cancel"]), 10)}


@benchmark
def first_batch():
    rows = {}
    command = [*OURS, "-l", "--app", "first_batch.py"]
    forked = figures([*command, FORK], SLOW_IMPORT="1")
    for method, more in (("auto", []), ("forkserver", [SERVER])):
        pairs = zip(figures([*command, *more], SLOW_IMPORT="1"), forked, strict=True)
        rows |= dict(
            zip((f"first batch, {e} epoch, {method} (s) / fork" for e in ("first", "later")), pairs, strict=True)
        )
    return rows


@benchmark
def memory():
    arrays = [*OURS, "-l", "--app", "idle.py", "+arrays=true"]
    if os.geteuid() == 0:  # with Docker's /dev/shm
        arrays = ["unshare", "-m", "sh", "-c", 'mount -t tmpfs -o size=64m tmpfs /dev/shm && exec "$@"', "-", *arrays]
    forked = megabytes_when_ready([*arrays, FORK])
    return {
        "4 workers on 1 GB of arrays, auto (MB) / fork": (megabytes_when_ready(arrays), forked),
        "4 workers on 1 GB of arrays, forkserver (MB) / fork": (megabytes_when_ready([*arrays, SERVER]), forked),
        "8 idle ranks (MB) / torchrun": (
            megabytes_when_ready([*OURS, "-l", "-n8", "--app", "idle.py"]),
            megabytes_when_ready(torchrun(8, "idle.py")),
        ),
    }


@benchmark
def lines():
    ours = [*OURS, "-l", "-n2", "--script", "chatter.py", "--"]
    began = time.perf_counter()
    output = run([*ours, "200000"])
    elapsed = time.perf_counter() - began
    assert len(re.findall(r"(?m)^\[rank [01]\] line \d+ of a rank that has much to say$", output)) == 400_000
    return {
        "400,000 lines (s) / torchrun --tee 3": (elapsed, seconds(torchrun(2, "--tee=3", "chatter.py", "200000"))),
        "console at 4,000,000 lines (MB) / at 400,000": [
            seconds_and_peak([*ours, n])[1] for n in ("2000000", "200000")
        ],
    }


@benchmark
def failure():
    commands = [*OURS, "-l", "-n2", "--script", "raises.py"], torchrun(2, "raises.py")
    return {"a rank raises, to the exit (s) / torchrun": [-figures(c, code=1)[0] + time.time() for c in commands]}


@benchmark
def long_job():
    ours = [*OURS, "-l", "-n2", "--script", "steps.py", "--", "kit"]
    return {"steps a second, all on / torchrun": (figures(ours)[0], figures(torchrun(2, "steps.py"))[0])}


@benchmark
def training_checks():
    """Two runs differ by more than the checks cost, so the last two rows have a clock around the hooks."""
    command = [*OURS, "-l", "-n2", "--script", "checked_steps.py"]
    without = [*command, "hydra.launcher.checks=none"]
    _, percent, start_ms = figures([*without, "--", "timed"])
    return {
        "a step with the training checks (ms) / without": (figures(command)[0], figures(without)[0]),
        "time within the checks (% of 2,000 steps) / 1%": (percent, 1),
        "their start and first step (ms) / 50 ms": (start_ms, 50),
    }


@benchmark
def polling():
    """The ranks and their workers are the user's. Of their threads, only ours count."""

    def usage(process):
        family = [process, *process.children(recursive=True)]
        users = {int(path.name[5:]) for path in Path().glob("user-*")}
        threads = [path for each in family for path in Path(f"/proc/{each.pid}/task").iterdir()]
        ours = [
            t for t in threads if int(t.parts[2]) not in users or (t / "comm").read_text().startswith("orchestrate-")
        ]
        return {t: int((t / "schedstat").read_text().split()[0]) / 1e9 for t in ours}

    command = [*OURS, "-l", "-n2", "--script", "trains.py"]
    with psutil.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        process.stdout.readline()
        time.sleep(12)
        before = usage(process)
        time.sleep(30)
        used = sum(seconds - before.get(thread, 0) for thread, seconds in usage(process).items())
        process.terminate()
    return {"our processes and threads (% of a core) / 0.5%": (100 * used / 30, 0.5)}


@benchmark
def built_in_task():
    def samples_a_second(command):
        """From the end of the first epoch to the end of the fourth."""
        with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True) as process:
            ends = {match[0]: time.perf_counter() for line in process.stdout if (match := re.search(r"epoch \d", line))}
        return 3 * 60_000 / (ends["epoch 4"] - ends["epoch 1"])

    ours = [*OURS, "-l", "-n2", "data=fashion_mnist", "data.workers=1", "task.epochs=4"]
    return {
        "built-in task (samples/s) / by hand": (samples_a_second(ours), samples_a_second(torchrun(2, "by_hand.py")))
    }


@benchmark
def background_save():
    return {"a save of 500 MB blocks (s) / a plain save": figures([*OURS, "-l", "-n2", "--script", "saves.py"])}


@benchmark
def checked_resume():
    return {
        f"the check of a resume, {kind} (s) / the save": figures(
            [*OURS, "-l", "--script", "checked_resume.py", "--", kind]
        )
        for kind in ("Checkpoints", "Lightning", "Trainer")
    }


@benchmark
def quick_commands():
    run([*OURS, "-l", "--app", "empty.py"])
    torch = seconds([sys.executable, "-c", "import torch"])
    commands = {"--help": (["--help"], 0), "status": (["status"], 0), "a refused typo": (["-l", "sede=1"], 2)}
    return {
        f"{name} (s) / import torch": (seconds(OURS + args, code), torch) for name, (args, code) in commands.items()
    }


@benchmark
def many_jobs():
    small, large = (seconds_and_peak([*OURS, "-l", "--app", "empty.py", f"+n=range({n})"]) for n in (100, 1000))
    return {
        "1,000 empty jobs (s) / 100": (large[0], small[0]),
        "1,000 empty jobs (MB) / 100": (large[1], small[1]),
        "status of 1,000 jobs (s) / 1 s": (seconds([*OURS, "status"]), 1),
    }


@benchmark
def very_many_jobs():
    small, large = (seconds([*OURS, "-l", "--app", "empty.py", f"+n=range({n})"]) for n in (1000, 10_000))
    return {"10,000 empty jobs (s) / 1,000": (large, small)}


@benchmark
def planning():
    def cpu_seconds(count):
        before = os.times()
        run([*OURS, "-l", "--dry-run", f"seed=range({count})"])
        return sum(os.times()[2:4]) - sum(before[2:4])

    def seconds_to_first_job(count):
        began = time.perf_counter()
        command = [*OURS, "-l", f"seed=range({count})"]
        with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True) as process:
            next(line for line in process.stderr if ": rank" in line)
            took = time.perf_counter() - began
            process.terminate()
            process.communicate()
        return took

    return {
        "--dry-run of 1,000 jobs (CPU s) / 100": (cpu_seconds(1000), cpu_seconds(100)),
        "first job of 1,000 starts (s) / a lone job": (seconds_to_first_job(1000), seconds_to_first_job(1)),
    }


@benchmark
def plot():
    run([*OURS, "-l", "--script", "logs_much.py"])
    took, peak = seconds_and_peak([*OURS, "plot"])
    return {"plot of a million rows (s) / 3 s": (took, 3), "the same (MB) / 200 MB": (peak, 200)}


@benchmark
def remote():
    """It needs root and sshd, as the tests of `--on` do. The project gets 200 more modules."""
    sys.path.append(str(ROOT / "tests"))
    import ssh_host

    with tempfile.TemporaryDirectory() as folder:
        project = shutil.copytree(ROOT / "benchmarks/programs", Path(folder, "project"))
        for number in range(200):
            (project / f"module_{number}.py").write_text(f"VALUE = {number}\n" * 1000)
        variables = {name: os.environ[name] for name in ("XDG_STATE_HOME", "CUDA_VISIBLE_DEVICES")}
        with contextlib.closing(ssh_host.Host(Path(folder, "host"), variables)) as host:

            def took(cwd, *args):
                began = time.perf_counter()
                subprocess.run([*OURS, *args], cwd=cwd, env=os.environ | host.env, capture_output=True, check=True)
                return time.perf_counter() - began

            launch = ["-l", "--app", "empty.py"]
            there = host.home / "orchestrate-projects/project"
            took(project, *launch, "--on", "box")
            return {
                "--on, unchanged code (s) / typed on the host": (
                    took(project, *launch, "--on", "box"),
                    took(there, *launch),
                ),
                "status of that run (s) / typed on the host": (took(project, "status"), took(there, "status")),
            }


@benchmark
def many_ranks():
    return {"idle console, 1,024 ranks (% of a core) / 2%": (figures([sys.executable, "idle_console.py"])[0], 2)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("names", nargs="*", help=", ".join(BENCHMARKS))
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(shutil.copytree(ROOT / "benchmarks/programs", Path(folder, "programs")))
        os.environ.update(XDG_STATE_HOME=folder, CUDA_VISIBLE_DEVICES="", GLOO_SOCKET_IFNAME="lo")
        for name in ("PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE"):
            os.environ.pop(name, None)
        print(f"{'':62}{'ours':>10}{'peer':>10}{'ratio':>8}   ratios of the single rounds")
        for name in options.names or [name for name in BENCHMARKS if name not in ("very_many_jobs", "cancelling")]:
            if name.startswith("slurm_") and "TEST_CLUSTER" not in os.environ:
                print(f"{name} needs the test cluster: use `make benchmark`")
                continue
            rounds = [BENCHMARKS[name]() for _ in range(options.repeats)]
            for row in rounds[0]:
                ours, peer = (statistics.median(each[row][side] for each in rounds) for side in (0, 1))
                ratios = " ".join(f"{each[row][0] / each[row][1]:.2f}" for each in rounds)
                print(f"{row:62}{ours:10.4g}{peer:10.4g}{ours / peer:8.2f}   {ratios}", flush=True)


if __name__ == "__main__":
    main()
