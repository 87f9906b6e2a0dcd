"""Counts the calls that a running Slurm job and its console make to the run folder, as ranks and nodes grow.

    NODE_CPUS=64 tests/cluster/with-lab .venv/bin/python benchmarks/metadata_calls.py

Each rank prints a line a second. strace counts every call that names a path in the run folder, lists it or asks for
attributes. Reads and writes of open files are data, and are left out.
"""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LAUNCH = [sys.executable, str(Path(__file__).resolve().parent.parent / "launch.py")]
SECONDS = 10


def calls_a_second(folder, nodes, tasks):
    (folder / "talks.py").write_text("import time\nwhile True:\n    print('step')\n    time.sleep(1)")
    run = folder / f"run-{nodes}-{tasks}"
    out = folder / "out"
    keys = [f"hydra.sweep.dir={run}", "hydra.launcher.cpus_per_task=1", "hydra.launcher.mem_gb=8"]
    command = [*LAUNCH, "-g", f"--nodes={nodes}", f"-n{tasks}", "--script", "talks.py", *keys]
    with out.open("w") as file, subprocess.Popen(command, cwd=folder, stdout=file, stderr=file) as console:
        while len({line for line in out.read_text().splitlines() if line.endswith("step")}) < nodes * tasks:
            assert console.poll() is None, out.read_text()
            time.sleep(1)
        time.sleep(5)
        ours = [
            each.pid for each in psutil.process_iter(["cmdline"]) if str(run) in " ".join(each.info["cmdline"] or [])
        ]
        trace = ["timeout", str(SECONDS), "strace", "-fqqy", "-e", "trace=%file,%stat,%statfs,getdents64"]
        trace += ["-o", folder / "trace"]
        subprocess.run([*trace, *(f"-p{pid}" for pid in ours)], check=False)
        subprocess.run([*LAUNCH, "cancel", run], check=True, capture_output=True)
    lines = (folder / "trace").read_text().splitlines()
    return sum(str(run) in line and "resumed>" not in line for line in lines) / SECONDS  # strace splits some calls.


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_STATE_HOME"] = temporary
        for size in ((1, 2), (2, 2), (2, 8), (2, 32), (2, 64)):
            print(
                f"{size[0]} node(s) x {size[1]} ranks: {calls_a_second(Path(temporary), *size):.0f} calls a second",
                flush=True,
            )
