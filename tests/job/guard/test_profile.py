import json
import re

import pytest
from harness import ROOT, stand_in_gpus

from orchestrate.console import profiles
from orchestrate.runs.records import Profile

pytestmark = pytest.mark.slow
TOP = """
    import torch, orchestrate

    class Items(torch.utils.data.Dataset):
        def __len__(self):
            return 10**6
        def __getitem__(self, index):
            time.sleep(0.5 * os.path.exists(f"loader{os.environ['RANK']}"))
            return torch.ones(2)
"""
BODY = """
    orchestrate.init()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 1))
    for step, batch in enumerate(torch.utils.data.DataLoader(Items(), num_workers=1)):
        end = time.thread_time() + (0.15 if os.path.exists(f"slow{rank}") else 0.02)
        while time.thread_time() < end: pass  # the work
        model(batch).sum().backward()
        print("training") if step == 3 else None
"""


@pytest.mark.parametrize("tries", [1, pytest.param(20, marks=[pytest.mark.long, pytest.mark.timeout(900)])])
@pytest.mark.long
def test_a_slow_rank_a_slow_loader_and_a_balanced_job_are_told_apart(project, tries):
    launch = project.start("-l", "-n4", "--app", project.app(BODY, TOP))
    launch.shows("training", 4)
    for rank in (n % 4 for n in range(3, 3 + tries)):
        for planted, words in [
            ("nothing", "the job is balanced"),
            (f"slow{rank}", rf"rank {rank} \S+ holds the others back: it computes.*# the work"),
            (f"loader{rank}", rf"rank {rank} \S+ holds the others back: it waits for its loader.*data.workers"),
        ]:
            project.write(planted, "")
            said = project.run("profile", "--seconds=4").out
            assert len(said.splitlines()) == 7, said
            assert re.match(words, said.splitlines()[-1]), said
            (project.path / planted).unlink()
    project.run("cancel")
    launch.ends(1)


def test_a_large_job_shows_only_its_outliers():
    found = dict.fromkeys(range(64), Profile(0, 0, 0.7, 0.3, "")) | {41: Profile(0, 0.7, 0, 0.3, "")}
    assert [row[0] for row in profiles.table(found, {})[1:]] == ["0", "41"]


@pytest.mark.parametrize("is_used", [False, True])
def test_gpu_use_is_shown_and_a_gpu_that_was_never_used_is_mentioned(project, is_used):
    project.write("gpus.json", json.dumps([{"uuid": "GPU-a", "percent": 37, "used": 3 << 30, "pids": [1] * is_used}]))
    env = stand_in_gpus(1) | {"PYTHONPATH": str(ROOT / "tests/stand_ins"), "GPUS": str(project.path / "gpus.json")}
    app = project.app("print('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.05)")
    launch = project.start("-l", "--app", app, env=env)
    launch.shows("up")
    assert "37%, 3.0 of 80 GiB" in project.run("profile", f"--seconds={6 if is_used else 1}").out
    project.write("go", "")
    assert ("held a GPU and never used it" in launch.ends().err) != is_used


def test_libraries_that_one_visible_gpu_would_mislead_know_the_whole_node(project):
    body = """
        dist.init_process_group("gloo")
        from torch.distributed.fsdp import _init_utils
        from accelerate import PartialState
        hybrid = _init_utils._init_intra_and_inter_node_groups(dist.group.WORLD, 1)
        sizes = [group.size() for group in (dist.new_subgroups(1)[0], dist.new_subgroups()[0], *hybrid)]
        print(sizes, PartialState(cpu=True).is_local_main_process)
    """
    app = project.app(body, "import torch.distributed as dist")
    said = project.run("-l", "-n2", "--app", app, "hydra.launcher.gpu_visibility=own", env=stand_in_gpus(2)).out
    assert sorted(said.splitlines()) == ["[rank 0] [1, 2, 2, 1] True", "[rank 1] [1, 2, 2, 1] False"]
