"""Runs the real command in a folder of its own, and finds the processes that it started."""

import contextlib
import io
import json
import os
import re
import shutil
import subprocess
import sys
import textwrap
import time
import uuid
from pathlib import Path

import forked_command
import psutil
import pytest

from orchestrate.cli import flags, results

ROOT = Path(__file__).resolve().parent.parent
PROGRAMS = ROOT / "tests" / "programs"
_NOT_INHERITED = ("COLUMNS", "OMP_NUM_THREADS", "PYTHONUNBUFFERED", "PYTHONDONTWRITEBYTECODE")
_GLOOS_GREETING = re.compile(r"(?m)^(\[[^]\n]+\] )?\[Gloo\] Rank .*\n")  # of some versions of torch
# Each rank then imports all for itself. That is quicker only where the queue would load torch for one small rank.
COLD = "hydra.launcher.warm_start=false"


def wait_for(condition, what="the condition", timeout=90):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.05)
    return value


def stand_in_gpus(count):
    """Ids with no hardware behind them. They also let more jobs run at once than there are cores."""
    return {"CUDA_VISIBLE_DEVICES": ",".join(map(str, range(count)))}


class Output:
    """What a command has written, and how it has ended."""

    def __init__(self, folder):
        self._files = [folder / f".{uuid.uuid4().hex}.{name}" for name in ("out", "err")]

    @property
    def out(self):
        return _GLOOS_GREETING.sub("", self._files[0].read_bytes().decode())

    @property
    def err(self):
        return self._files[1].read_bytes().decode()

    def has_status(self, code):
        assert code is None or self.returncode == code, f"exit {self.returncode}\n{self.out[-3000:]}\n{self.err}"
        return self

    def shows(self, text, count=1, timeout=90):
        pattern = r"\b" * text.isalpha() + re.escape(text)  # "up" is not in "group"

        def shown():
            ended = self.poll() is not None
            found = len(re.findall(pattern, self.out + self.err)) >= count
            assert found or not ended, f"it ended without showing {text!r}:\n{self.out}\n{self.err}"
            return found

        return wait_for(shown, repr(text), timeout)

    def ends(self, code=0, timeout=240):
        self.wait(timeout)
        return self.has_status(code)


class Forked(Output, forked_command.Process):
    def __init__(self, argv, folder, env):
        Output.__init__(self, folder)
        forked_command.Process.__init__(self, argv, folder, env, *self._files)


class Running(Output, subprocess.Popen):
    def __init__(self, command, folder, **options):
        Output.__init__(self, folder)
        with self._files[0].open("wb") as out, self._files[1].open("wb") as err:
            streams = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            subprocess.Popen.__init__(self, command, **streams | options)


class Project:
    def __init__(self, path):
        self.path = Path(path)
        self.path.mkdir(parents=True, exist_ok=True)
        self._mark = uuid.uuid4().hex
        # Without a SLURM_CONF, Slurm's commands would ask the DNS for a cluster.
        inherited = {"SLURM_CONF": os.devnull} | {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        self.env = inherited | {
            forked_command.MARK: self._mark,
            "CUDA_VISIBLE_DEVICES": "",
            "XDG_STATE_HOME": str(self.path / ".state"),
            "ORCHESTRATE_LEASE_DIR": str(self.path / ".leases"),
        }

    def write(self, name, text):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(textwrap.dedent(text).lstrip("\n"))
        return name

    def copy(self, *names):
        for name in names:
            shutil.copy(PROGRAMS / name, self.path)
        return names[0]

    def app(self, body, top="", name="app.py"):
        """A Hydra program around the body of its task."""
        head = "import os, sys, time\nimport hydra\n" + textwrap.dedent(top)
        task = textwrap.indent(textwrap.dedent(body).strip("\n"), "    ")
        main = "@hydra.main(version_base=None)\ndef main(cfg):\n    rank = int(os.environ['RANK'])\n"
        return self.write(name, f"{head}\n{main}{task}\n\nif __name__ == '__main__':\n    main()\n")

    def env_with(self, changes):
        return {name: value for name, value in (self.env | (changes or {})).items() if value is not None}

    def spawn(self, *command, env=None, **options):
        return Running(list(map(str, command)), self.path, cwd=self.path, env=self.env_with(env), **options)

    def start(self, *args, **options):
        return self.spawn(sys.executable, ROOT / "launch.py", *args, **options)

    def run(self, *args, code=0, **options):
        return self.start(*args, **options).ends(code)

    def python(self, *args, code=0, **options):
        return self.spawn(sys.executable, *args, **options).ends(code)

    def refused(self, *args, **options):
        """The message of a launch that must be refused, cleanly."""
        done = self.run(*args, code=2, **options)
        assert "Traceback" not in done.err
        return done.err

    def status(self, *args):
        """`status --json`, run in this process: there are hundreds of these calls."""
        with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stdout(io.StringIO()) as out:
            patch.chdir(self.path)
            patch.setenv("XDG_STATE_HOME", self.env["XDG_STATE_HOME"])
            results.do_status(flags.parse(["status", "--json", *map(str, args)]))
        return json.loads(out.getvalue())

    def jobs(self, *args):
        return self.status(*args)["jobs"]

    def cases(self):
        """The jobs of a sweep over `case`, by case."""
        return {next(o for o in job["overrides"] if "case=" in o).split("=")[1]: job for job in self.jobs()}

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if (
                    process.environ().get(forked_command.MARK) == self._mark
                    and process.status() != psutil.STATUS_ZOMBIE
                ):
                    found.append(process)
        return found

    def is_left_clean(self, timeout=5):
        wait_for(lambda: not self.processes(), "every process to end", timeout)

    def close(self):
        try:
            self.is_left_clean(15)
        finally:
            for process in self.processes():
                with contextlib.suppress(psutil.Error):
                    process.kill()


class QuickProject(Project):
    """It spares the command and its queue their imports, unless the test has a say in how the interpreter starts."""

    def __init__(self, path):
        super().__init__(path)
        forked_command.server()

    def start(self, *args, env=None, **options):
        merged = self.env_with(env)
        changed = {name for name, _ in merged.items() - os.environ.items()}
        if options or any(name.startswith(("PYTHON", "LC_", "LANG", "TZ")) for name in changed):
            return super().start(*args, env=env, **options)
        return Forked([str(ROOT / "launch.py"), *map(str, args)], self.path, merged)


def log_of(job, name):
    return (Path(job["logs"]) / name).read_text(errors="replace")


def verdict_of(job):
    return json.loads(log_of(job, "verdict.json"))


# The built-in task with shuffling, dropout, batch norm, augmentation in workers and a scheduler.
RANDOM_EVERYTHING = ["model=cnn", "model.channels=[4,8]", "task.epochs=3", "data.workers=1", "data.train.shift=1"]
RANDOM_EVERYTHING += ["data.train._target_=interruptible.Digits", "++data.train.gate=800"]


def final_weights(job):
    import torch

    return torch.load(max(Path(job["dir"]).glob("checkpoints/step-*.pt")))["parts"]["model"]


def same_bits(job, other):
    ours = final_weights(job)
    theirs = final_weights(other)
    return ours.keys() == theirs.keys() and all(ours[key].equal(theirs[key]) for key in ours)


def slurm(*command):
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def lab(action, host):
    subprocess.run([ROOT / "tests/cluster/lab", action, os.environ["TEST_CLUSTER"], host], check=True)


def steps_of(done, job):
    """The steps that each rank of a job of programs/stacks.py has taken, over all its attempts."""
    return [[int(n) for n in re.findall(rf"\[job {job} rank {rank}\] step (\d+)", done.out)] for rank in range(2)]


def on_another_host(project, *args):
    """A namespace of its own hides our processes from it, just as on another host."""
    if shutil.which("unshare") is None or project.spawn("unshare", "--pid", "--fork", "true").ends(None).returncode:
        pytest.skip("needs the right to make namespaces")
    return project.spawn("unshare", "--pid", "--fork", "--mount-proc", sys.executable, ROOT / "launch.py", *args)


def checkout(commit, folder):
    """Unpack a release. CI has the history, and must not skip what needs it."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", commit], capture_output=True)
    if archive.returncode:
        reason = f"needs commit {commit} from the repository's history: git fetch --unshallow"
        (pytest.fail if os.environ.get("REQUIRE_HISTORY") else pytest.skip)(reason)
    subprocess.run(["tar", "-x", "-C", folder], input=archive.stdout, check=True)
    return folder
