"""Measures what a service adds to a local job: to the launch, and in CPU time while both are idle.

    .venv/bin/python benchmarks/services.py

The service is `sleep`, which is ready at once, or Python's own HTTP server. Each launch is the median of ten.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

LAUNCH = [sys.executable, str(Path(__file__).resolve().parent.parent / "launch.py"), "-l", "--script", "waits.py"]
KEY = "hydra.launcher.services.one"
SERVICES = {
    "none": [],
    "sleep": [f"{KEY}.command='sleep 600'", f"{KEY}.ready=none"],
    "http.server": [f"{KEY}.command='{sys.executable} -m http.server -b $HOST $PORT'"],
}
IDLE_S = 20
_QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


def launch_s(folder, overrides):
    began = time.monotonic()
    subprocess.run([*LAUNCH, *overrides, "--", "0"], cwd=folder, check=True, capture_output=True)
    return time.monotonic() - began


def idle_share(folder, overrides):
    """Return the share of a core that all of the launch's processes take."""
    with subprocess.Popen([*LAUNCH, *overrides, "--", str(IDLE_S + 20)], cwd=folder, **_QUIET) as job:
        time.sleep(15)
        family = [psutil.Process(job.pid), *psutil.Process(job.pid).children(recursive=True)]
        before = sum(sum(each.cpu_times()[:2]) for each in family)
        time.sleep(IDLE_S)
        return (sum(sum(each.cpu_times()[:2]) for each in family) - before) / IDLE_S


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        os.environ["XDG_STATE_HOME"] = temporary
        Path(temporary, "waits.py").write_text("import sys, time\ntime.sleep(float(sys.argv[1]))\n")
        for name, overrides in SERVICES.items():
            seconds = statistics.median(launch_s(temporary, overrides) for _ in range(10))
            print(f"{name}: launch {seconds:.2f} s, idle {idle_share(temporary, overrides):.1%} of a core", flush=True)
