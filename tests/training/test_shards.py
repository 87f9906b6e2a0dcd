import itertools
import os
import random
import re
import signal
import time

import psutil
import pytest
import torch
from harness import PROGRAMS, wait_for

import orchestrate
from orchestrate.util import environment

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_a_checkpoint_loads_under_any_sharding_and_number_of_ranks(job):
    training = job("script", file=str(PROGRAMS / "sharded.py"))
    results = []
    for kind, ranks in [("whole", 1), ("fsdp", 2), ("fsdp", 3), ("tensor", 2), ("whole", 1), ("fsdp", 2)]:
        outcome = training.attempt(ranks=ranks, config={"kind": kind, "steps": 2})
        assert outcome["error"] is None
        results.append(outcome["result"])
    assert [result["start"] for result in results] == [0, 2, 4, 6, 8, 10]
    assert all(later["loaded"] == earlier["ended"] for earlier, later in itertools.pairwise(results))

    folders = sorted((training.folder / "saved").glob("shards-*"))
    sizes = [file.stat().st_size for file in folders[0].glob("*.distcp")]
    assert len(folders) == 2  # The others have gone with their checkpoints.
    assert len(sizes) == 2
    assert max(sizes) < 0.6 * sum(sizes)
    model = torch.nn.Sequential(torch.nn.Linear(7, 600), torch.nn.ReLU(), torch.nn.Linear(600, 5))
    assert orchestrate.Checkpoints(training.folder / "saved", model=model).load() == 12
    assert model[0].weight.double().flatten().cumsum(0).sum().item() == results[-1]["ended"][0]

    os.truncate(next(max(folders).glob("*.distcp")), 100)
    with pytest.warns(UserWarning, match="unreadable"):
        assert orchestrate.Checkpoints(training.folder / "saved", model=model).load() == 11


@pytest.mark.long
def test_a_kill_of_any_rank_at_any_moment_leaves_a_whole_checkpoint(project):
    app = project.copy("sharded.py")
    rng = random.Random(0)
    kills = 8
    launch = project.start(
        "-l", "-n2", "--app", app, "+kind=fsdp", "+steps=9999", f"hydra.launcher.max_restarts={kills}"
    )

    def ranks_that_have_saved():
        pids = [int(pid) for pid in set(re.findall(r"saved (\d+)\n", launch.out))]
        live = sorted(filter(psutil.pid_exists, pids))
        return live if len(live) == 2 else None

    for kill in range(kills):
        live = wait_for(ranks_that_have_saved)
        time.sleep(rng.uniform(0, 0.2))
        os.kill(rng.choice(live), signal.SIGKILL)
        launch.shows("restarts", kill + 1)
    project.run("cancel")
    launch.ends(1)
    assert "unreadable" not in launch.err
    assert launch.err.count("killed by SIGKILL") == kills
    digests = {row["step"]: row["digest"] for row in orchestrate.Run(project.status()["dir"]).metrics()}
    project.run("-l", "--app", app, "+kind=whole,zero", "+steps=0", code=1)
    whole, zero = project.jobs()
    assert sum(whole["result"]["loaded"]) == digests[whole["result"]["start"]]
    assert "sharded by FSDP1 or ZeRO" in zero["failure"]["message"]


def test_no_job_removes_the_shards_of_another(job):
    training = job("script", file=str(PROGRAMS / "sharded.py"), ranks=2, config={"kind": "fsdp", "steps": 2})
    for name in ("first", "second"):
        assert training.attempt(env={environment.JOB_KEY: f"{name}/0"})["error"] is None
    assert len(list(training.folder.glob("saved/shards-*"))) == 4


@pytest.mark.long
def test_a_launched_job_that_destroys_its_group_first_finishes_its_save_in_the_background(project):
    project.run("-l", "-n2", "--app", project.copy("sharded.py"), "+kind=fsdp", "+steps=2", "+waits=false")
    model = torch.nn.Sequential(torch.nn.Linear(7, 600), torch.nn.ReLU(), torch.nn.Linear(600, 5))
    assert orchestrate.Checkpoints(project.path / "saved", model=model).load() == 2
