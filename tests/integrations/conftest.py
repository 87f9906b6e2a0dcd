"""The fixtures that run Lightning and Trainer programs attempt by attempt, through tests/stopped_fits.py."""

import json
import re
import subprocess
import sys

import pytest
from harness import ROOT, Project
from trackers import QUIET


@pytest.fixture(scope="session")
def ask(tmp_path_factory):
    env = Project(tmp_path_factory.mktemp("fits")).env | QUIET
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    command = [sys.executable, ROOT / "tests/stopped_fits.py"]
    # Linux shares a crowded machine out by session, and each guard of the other tests has one.
    with subprocess.Popen(command, env=env, start_new_session=True, **pipes) as server:

        def ask(folder, **request):
            print(json.dumps({"folder": str(folder), **request}), file=server.stdin, flush=True)
            return json.loads(next(line for line in server.stdout if line.startswith("answer ")).partition(" ")[2])

        yield ask


class Job:
    def __init__(self, ask, folder, program, **parts):
        self._ask = ask
        self._parts = {"special": program, "ranks": 1, **parts}
        self.folder = folder / "job"
        self._attempts = 0

    def attempt(self, stop_at=None, **parts):
        """Return the outcome of the next attempt, with its output. It is signalled in that forward pass."""
        outcome = self._ask(self.folder, parts=self._parts | parts, attempt=self._attempts, stop_at=stop_at)
        output = (self.folder / f"{self._attempts}.0.log").read_text()
        self._attempts += 1
        return outcome | {"output": output, "steps": [int(step) for step in re.findall(r"(?m)^step (\d+)", output)]}

    def unbroken(self):
        return self._ask(self.folder.with_name("unbroken"), parts=self._parts, attempt=9, frameworks=False)["result"]


@pytest.fixture
def job(ask, tmp_path):
    return lambda program, **parts: Job(ask, tmp_path, program, **parts)
