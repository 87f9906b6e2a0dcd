"""A seeded campaign: a project's files are edited, moved and deleted at random moments of a queued sweep.

Each job reaches some of the files, each in its own way, and prints what it has found. Every file says `old`.
"""

import os
import random
import re
import shutil
import time
from pathlib import Path

from harness import log_of

from orchestrate.runs.files import read_unnoticed

FILES = {
    "model.py": "VALUE = 'old'\n",
    "lib/__init__.py": "",
    "lib/late.py": "VALUE = 'old'\n",
    "tools/child.py": "import helper\nprint(helper.VALUE, 'old')\n",
    "tools/helper.py": "VALUE = 'old'\n",
    "tools/isolated.py": "print('old')\n",
    "params.yaml": "old\n",
    "optional.toml": "old\n",
    "conf/config.yaml": "value: old\n",
    "conf/parts/a.yaml": "old\n",
    "conf/parts/b.yaml": "old\n",
    "scripts/env.sh": "VALUE=old\n",
    "scripts/inner.sh": "echo old\n",
    "scripts/table.cfg": "old\n",
}
# Python is shown the snapshot, so a job that only uses these ways must complete.
THROUGH_PYTHON = {
    "imported": "model.VALUE",
    "late": "importlib.import_module('lib.late').VALUE",
    "opened": "open('params.yaml').read()",
    "beside": "Path(__file__).with_name('params.yaml').read_text()",
    "optional": "Path('optional.toml').read_text() if os.path.exists('optional.toml') else 'default'",
    "globbed": "[path.read_text().strip() for path in sorted(Path('conf').glob('*/*.yaml'))]",
    "child": "run(sys.executable, 'tools/child.py')",
    "data": "Path(__file__).with_name('data').joinpath('x.bin').read_text()",
}
THROUGH_OTHERS = {
    "cat": "run('cat', 'scripts/table.cfg')",
    "shell": "run('sh', 'scripts/inner.sh')",
    "sourced": "run('sh', '-c', '[ -f scripts/env.sh ] && . scripts/env.sh; echo $VALUE')",
    "isolated": "run(sys.executable, '-I', 'tools/isolated.py')",
}
EXPECTED = dict.fromkeys(THROUGH_PYTHON | THROUGH_OTHERS, "old")
EXPECTED |= {"globbed": "['old', 'old']", "child": "old old", "data": "data"}
_WORK = """
import importlib, os, subprocess, sys, time
from pathlib import Path
import model

def run(*command):
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)
    return done.stdout

def work(ways):
    for way in ways.split("+"):
        time.sleep(0.03)
        print("FOUND", way, str(eval(WAYS[way])).strip())
    Path(__file__).with_name("results").joinpath(ways).touch()

WAYS = {ways!r}
"""
_SHELL = """#!/bin/bash
cd "$(dirname "$0")"
export PYTHONPATH=.
case $1 in *sourced*) [ -f scripts/env.sh ] && source scripts/env.sh; echo FOUND sourced $VALUE;; esac
{python} train.py "$1"
echo FOUND end old
"""
_APP = """
import hydra
@hydra.main(version_base=None, config_path="conf", config_name="config")
def main(cfg):
    print("FOUND config", cfg.value)
    work(cfg.ways)
main()
"""


def write(project, way, python):
    """Return the flags that name the program, and its arguments."""
    project.write("pyproject.toml", "")
    for name, text in FILES.items():
        project.write(name, text)
    work = _WORK.format(ways=THROUGH_PYTHON | THROUGH_OTHERS)
    project.write("train.py", work + (_APP if way == "app" else "work(sys.argv[1])\nprint('FOUND end old')\n"))
    if way == "app":
        return ["--app", "train.py"], []
    if way == "exec":
        project.write("run.sh", _SHELL.format(python=python))
        (project.path / "run.sh").chmod(0o755)
        return ["--exec", "./run.sh"], ["--", "${ways}"]
    return ["--script", "train.py"], ["--", "${ways}"]


def write_data(folder):
    for name in ("data", "results"):
        (folder / name).mkdir(parents=True)
    (folder / "data/x.bin").write_text("data")


def sweep(chance, jobs):
    """Every other job has one way that is not Python's. The queue takes them one by one."""
    points = set()
    while len(points) < jobs:
        ways = chance.sample(sorted(THROUGH_PYTHON), 4) + chance.sample(sorted(THROUGH_OTHERS), len(points) % 2)
        points.add("+".join(chance.sample(ways, len(ways))))
    values = ",".join(f"'{point}'" for point in chance.sample(sorted(points), jobs))
    return [f"+ways={values}", "hydra.launcher.array_parallelism=1"]


def change_something(chance, folder):
    """Return what was changed, which may be a folder. A plain read of a changed file could pass for a job's."""
    present = [name for name in [*FILES, "train.py", "run.sh"] if (folder / name).exists()]
    if not present:
        return None
    name = chance.choice(present)
    how = chance.choice(["edit", "edit", "replace", "move", "delete", "folder"])
    path = folder / name
    if how in ("edit", "replace"):
        target = path if how == "edit" else path.with_name(".swap")
        target.write_text(read_unnoticed(path).decode().replace("old", "NEW"))
        shutil.copymode(path, target)
        os.replace(target, path)
    elif how == "move":
        path.rename(path.with_name(f"moved_{path.name}"))
    elif how == "folder" and path.parent != folder:
        path.parent.rename(folder / f"moved_{chance.random()}")
        return os.path.dirname(name)
    else:
        path.unlink()
    return name


def check(jobs, changed):
    """Return how many jobs have failed."""
    for job in jobs:
        ways = re.findall(r"\w+", job["overrides"][0].partition("=")[2])
        found = dict(re.findall(r"(?m)^FOUND (\w+) ?(.*)", log_of(job, "rank0.out")))
        story = f"job {job['number']} after changes to {changed}: {found}, {job['failure']}, {log_of(job, 'rank0.err')}"
        if job["state"] == "completed":
            assert found.keys() >= set(ways), story
            assert found == {way: EXPECTED.get(way, "old") for way in found}, story
        else:
            assert any(name in job["failure"]["message"] for name in changed), story
            # `run.sh` names its optional file in every job, and only the shell knows which of them need it.
            # Python opens its main script in C, so an edit in that very moment cannot be kept from it.
            is_unavoidable = re.search(r"env\.sh was moved|(train|child)\.py (has|was)", job["failure"]["message"])
            assert THROUGH_OTHERS.keys() & ways or is_unavoidable, story
    return sum(job["state"] != "completed" for job in jobs)


def campaign(project, way, seed, flags, jobs=4, there=None, python="python", pause_s=0.15):
    """Under `--on`, the files change in the project's folder `there`, also by later launches."""
    chance = random.Random(f"{way} {seed}")
    program, arguments = write(project, way, python)
    folder = there or project.path
    write_data(folder)
    run = project.run(*flags, "--detach", *program, *sweep(chance, jobs), *arguments).out.strip()
    waiting = project.start("wait", run)
    changed = []
    if there:
        project.write("other.py", "")
        changed.append(change_something(chance, project.path))
        project.run(*flags, "--detach", "--script", "other.py")
    while waiting.poll() is None:
        time.sleep(chance.expovariate(1 / pause_s))
        changed += filter(None, [change_something(chance, folder)])
    found = project.jobs(run)
    assert len(found) == jobs
    failed = check(found, changed)
    assert len(list(Path(folder, "results").iterdir())) >= jobs - failed
    return failed
