"""Generated datasets give the batches that plain Python's forked workers give, with either start method."""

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


def compare(project, programs, method, seed):
    """Return, for each program, whether its loader warned that it forks."""
    names = [f"program{index}" for index in range(len(programs))]
    for index, traits in enumerate(programs):
        project.write(f"program{index}.py", generated_datasets.write(traits, seed * 1000 + index))
    expected = project.python(project.write("plain.py", PLAIN_PYTHON), *names).out.splitlines()
    targets = ",".join(f"{name}.main" for name in names)
    launch = ["-l", "-n1", f"task._target_={targets}", f"hydra.launcher.start_method={method}"]
    project.run(*launch, env=stand_in_gpus(3), code=None)
    jobs = project.jobs()
    for traits, job, batches in zip(programs, jobs, expected, strict=True):
        assert (traits, job["failure"], job["result"]) == (traits, None, json.loads(batches))
    return ["start by fork" in log_of(job, "rank0.err") for job in jobs]


SEEDS = [0, pytest.param(1, marks=pytest.mark.long)]


@pytest.mark.parametrize("seed", SEEDS)
def test_watched_forks_give_the_same_batches_without_a_warning(project, seed):
    programs = in_groups(SENDABLE | UNSENDABLE, 8, random.Random(seed))
    assert not any(compare(project, programs, "auto", seed))


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.long
def test_the_server_gives_the_same_batches_or_the_loader_warns_and_forks(project, seed):
    rng = random.Random(seed)
    sendable = in_groups(SENDABLE, 4, rng)
    unsendable = [[name, rng.choice(sorted(SENDABLE))] for name in UNSENDABLE]
    has_forked = compare(project, sendable + unsendable, "forkserver", seed)
    assert [traits for traits, forked in zip(sendable + unsendable, has_forked, strict=True) if forked] == unsendable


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
