import itertools
import os
import random
import re
import signal
import time

import psutil
import pytest
import torch
from harness import wait_for
from variants import long

import orchestrate

pytestmark = pytest.mark.slow


FEW_LAYOUTS = [("whole", 1), ("fsdp", 3), ("tensor", 2)]
ALL_LAYOUTS = [("whole", 1), ("fsdp", 2), ("fsdp", 3), ("tensor", 2), ("whole", 1), ("fsdp", 2)]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("layouts", [FEW_LAYOUTS, *long(ALL_LAYOUTS)], ids=["few", "all"])
def test_a_checkpoint_loads_under_any_sharding_and_number_of_ranks(project, layouts):
    steps = 2 * len(layouts)
    sharded = [ranks for kind, ranks in layouts if kind != "whole"]
    kinds, ranks = (f"[{','.join(map(str, column))}]" for column in zip(*layouts, strict=True))
    keys = [
        f"+kinds={kinds}",
        f"+ranks={ranks}",
        "+i=" + ",".join(f"'{i}'" for i in range(len(layouts))),
        "+kind='${kinds.${i}}'",
        "+steps=2",
    ]
    keys += ["hydra.launcher.tasks_per_node='${ranks.${i}}'", "hydra.launcher.array_parallelism=1"]
    project.run("-l", "--app", project.copy("sharded.py"), *keys)
    results = [job["result"] for job in project.jobs()]
    assert [result["start"] for result in results] == list(range(0, steps, 2))
    assert all(later["loaded"] == earlier["ended"] for earlier, later in itertools.pairwise(results))

    folders = sorted((project.path / "saved").glob("shards-*"))
    sizes = [file.stat().st_size for file in folders[0].glob("*.distcp")]
    assert len(folders) == 2 * len(sharded)  # No job removes another's.
    assert len(sizes) == sharded[0]
    assert max(sizes) < 1.2 / sharded[0] * sum(sizes)
    model = torch.nn.Sequential(torch.nn.Linear(7, 600), torch.nn.ReLU(), torch.nn.Linear(600, 5))
    assert orchestrate.Checkpoints(project.path / "saved", model=model).load() == steps
    assert model[0].weight.double().flatten().cumsum(0).sum().item() == results[-1]["ended"][0]

    os.truncate(next(max(folders).glob("*.distcp")), 100)
    with pytest.warns(UserWarning, match="unreadable"):
        assert orchestrate.Checkpoints(project.path / "saved", model=model).load() == steps - 1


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
