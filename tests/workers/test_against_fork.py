"""Generated datasets give the batches that plain Python's forked workers give, with either start method."""

import itertools
import json
import random

import generated_datasets
import pytest
from generated_datasets import SENDABLE, UNSENDABLE
from harness import log_of, stand_in_gpus

pytestmark = pytest.mark.slow
# Each program runs in a child of its own, so that torch is imported once.
PLAIN_PYTHON = """
    import importlib, json, os, sys, torch
    for name in sys.argv[1:]:
        if os.fork() == 0:
            print(json.dumps(importlib.import_module(name).main()), flush=True)
            sys.exit()
        assert os.wait()[1] == 0, name
"""


def in_groups(names, size, rng):
    shuffled = rng.sample(sorted(names), len(names))
    return [shuffled[start : start + size] for start in range(0, len(shuffled), size)]


def compare(project, programs, methods, seed):
    """Return, for each start method, the programs whose loaders warned that they fork."""
    names = [f"program{index}" for index in range(len(programs))]
    for index, traits in enumerate(programs):
        project.write(f"program{index}.py", generated_datasets.write(traits, seed * 1000 + index))
    expected = project.python(project.write("plain.py", PLAIN_PYTHON), *names).out.splitlines()
    targets = ",".join(f"{name}.main" for name in names)
    sweep = [f"+method={','.join(methods)}", "hydra.launcher.start_method=${method}", f"task._target_={targets}"]
    project.run("-l", "-n1", *sweep, env=stand_in_gpus(3), code=None)
    cases = itertools.product(methods, zip(programs, expected, strict=True))
    forked = {method: [] for method in methods}
    for (method, (traits, batches)), job in zip(cases, project.jobs(), strict=True):
        assert (method, traits, job["failure"], job["result"]) == (method, traits, None, json.loads(batches))
        if "start by fork" in log_of(job, "rank0.err"):
            forked[method].append(traits)
    return forked


def test_a_sample_gives_the_same_batches_with_either_start_method(project):
    """Two programs share all the traits that the server can send. The third has some that make a loader fork."""
    rng = random.Random(0)
    unsendable = in_groups(UNSENDABLE, 6, rng)[:1]
    programs = in_groups(SENDABLE, 11, rng) + unsendable
    assert compare(project, programs, ["auto", "forkserver"], seed=0) == {"auto": [], "forkserver": unsendable}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.long
def test_watched_forks_give_the_same_batches_without_a_warning(project, seed):
    programs = in_groups(SENDABLE | UNSENDABLE, 8, random.Random(seed))
    assert compare(project, programs, ["auto"], seed) == {"auto": []}


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.long
def test_the_server_gives_the_same_batches_or_the_loader_warns_and_forks(project, seed):
    rng = random.Random(seed)
    sendable = in_groups(SENDABLE, 4, rng)
    unsendable = [[name, rng.choice(sorted(SENDABLE))] for name in UNSENDABLE]
    assert compare(project, sendable + unsendable, ["forkserver"], seed) == {"forkserver": unsendable}


NEEDS_CUDA = """
def collate(items):
    if str(os.getppid()) == os.environ.get("RANK_PID"):
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
    return list(items)

if "RANK" in os.environ and "RANK_PID" not in os.environ:
    os.environ["RANK_PID"] = str(os.getpid())
"""


def rescue(project, programs):
    """Return how many of the programs have completed, once each has been checked against plain Python."""
    names = [f"program{index}" for index in range(len(programs))]
    for index, traits in enumerate(programs):
        source = generated_datasets.write(traits, index).replace("collate_fn=list", "collate_fn=collate")
        project.write(f"program{index}.py", source + NEEDS_CUDA)
    expected = project.python(project.write("plain.py", PLAIN_PYTHON), *names).out.splitlines()
    project.start("-l", "-n1", f"task._target_={','.join(f'{name}.main' for name in names)}").ends(None, timeout=1100)
    jobs = project.jobs()
    wrong = [
        traits
        for traits, job, batches in zip(programs, jobs, expected, strict=True)
        if not job["failure"] and job["result"] != json.loads(batches)
    ]
    assert wrong == []
    return sum(not job["failure"] for job in jobs)


@pytest.mark.long
@pytest.mark.timeout(1200)
def test_a_rescue_by_a_new_interpreter_gives_the_same_batches_or_fails(project):
    programs = in_groups(SENDABLE, 2, random.Random(0)) + [[name] for name in UNSENDABLE]
    assert rescue(project, programs) > len(SENDABLE) / 4


@pytest.mark.long
def test_a_rescue_leaves_later_workers_their_numbers(project):
    assert rescue(project, [["python_generator", "process_name"]] * 2) == 2
