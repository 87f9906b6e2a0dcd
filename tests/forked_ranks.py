"""Fixtures that run a program attempt by attempt, in ranks that are forked from tests/stopped_fits.py.

That server has imported torch and the frameworks, which is most of what a real launch of a small training costs.
"""

import atexit
import functools
import json
import re
import subprocess
import sys

import pytest
from harness import ROOT, Project
from trackers import QUIET


@functools.cache
def _server(base_folder):
    """There is one for all the folders of tests that use it. It ends when its input is closed."""
    env = Project(base_folder / "forked-ranks").env | QUIET
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    # Linux shares a crowded machine out by session, and each guard of the other tests has one.
    server = subprocess.Popen(
        [sys.executable, ROOT / "tests/stopped_fits.py"], env=env, start_new_session=True, **pipes
    )
    atexit.register(server.communicate)
    return server


@pytest.fixture(scope="session")
def ask(tmp_path_factory):
    server = _server(tmp_path_factory.getbasetemp())

    def ask(folder, **request):
        print(json.dumps({"folder": str(folder), **request}), file=server.stdin, flush=True)
        return json.loads(next(line for line in server.stdout if line.startswith("answer ")).partition(" ")[2])

    return ask


class Job:
    def __init__(self, ask, folder, program, **parts):
        self._ask = ask
        self._parts = {"special": program, "ranks": 1, **parts}
        self.folder = folder / "job"
        self._attempts = 0

    def attempt(self, stop_at=None, frameworks=True, **parts):
        """Return the outcome of the next attempt, with its output. It is signalled in that forward pass."""
        request = {"attempt": self._attempts, "stop_at": stop_at, "frameworks": frameworks}
        outcome = self._ask(self.folder, parts=self._parts | parts, **request)
        output = (self.folder / f"{self._attempts}.0.log").read_text()
        self._attempts += 1
        return outcome | {"output": output, "steps": [int(step) for step in re.findall(r"(?m)^step (\d+)", output)]}

    def unbroken(self):
        return self._ask(self.folder.with_name("unbroken"), parts=self._parts, attempt=9, frameworks=False)["result"]


@pytest.fixture
def job(ask, tmp_path):
    return lambda program, **parts: Job(ask, tmp_path, program, **parts)
