import random

import pytest

from orchestrate.backends.held import granted, placing
from orchestrate.backends.held.granted import Granted, Node
from orchestrate.backends.held.messages import Needs
from orchestrate.backends.protocol import Sizing
from orchestrate.backends.slurm import scheduler
from orchestrate.runs.records import Job, Size
from orchestrate.runs.settings import Settings
from orchestrate.util.errors import Refused

TWO_NODES = Granted("7", {"a": Node(8, 4), "b": Node(8, 4)}, "a", 60, 3600, False)
SHOWN = """JobId=7 JobName=x
     Nodes=gpu[01-02] CPU_IDs=0-3,8 Mem=0 GRES=gpu:a100:3(IDX:0-1,3)
     Nodes=cpu9 CPU_IDs=5 Mem=0 GRES=
"""
ON_LOGIN_NODE = {"SLURM_JOB_ID": "7", "SLURM_JOB_NODELIST": "a"}
ON_ITS_NODE = ON_LOGIN_NODE | {"SLURMD_NODENAME": "a", "SLURM_GPUS_ON_NODE": "2", "CUDA_VISIBLE_DEVICES": "0,1"}


def needs(gpus, sharers=1, cores=0):
    return Needs(gpus, sharers, cores, 256, [], 0)


def test_what_slurm_has_granted_is_read_for_each_kind_of_node():
    assert granted.parse_nodes(SHOWN) == {"gpu[01-02]": Node(5, 3), "cpu9": Node(1, 0)}
    assert list(map(scheduler.parse_minutes, ["1-02:30:00", "00:05:00", "UNLIMITED"])) == [1590, 5, None]


@pytest.mark.parametrize(
    ("env", "goes_through_slurm"),
    [
        ({}, False),
        ({"SLURM_JOB_ID": "7"}, False),
        (ON_LOGIN_NODE, True),
        (ON_ITS_NODE, False),
        (ON_ITS_NODE | {"SLURM_PTY_PORT": "1"}, True),
        (ON_ITS_NODE | {"SLURM_STEP_ID": "4294967290"}, True),
        (ON_ITS_NODE | {"SLURM_PTY_PORT": "1", "CUDA_VISIBLE_DEVICES": "1"}, False),
        (ON_ITS_NODE | {"SLURM_JOB_NODELIST": "[a-b]"}, True),
        (ON_ITS_NODE | {"SLURM_JOB_NODELIST": "[a-b]", "SLURM_STEP_NUM_TASKS": "2"}, False),
        (ON_ITS_NODE | {"SLURM_JOB_NODELIST": "[a-b]", "ORCHESTRATE_JOB_DIR": "/x"}, False),
    ],
)
def test_which_shells_launch_into_their_allocation(env, goes_through_slurm, monkeypatch):
    monkeypatch.setattr(granted.shutil, "which", lambda _: "/usr/bin/srun")
    assert (granted.of_shell(env) == "7") == goes_through_slurm


@pytest.mark.parametrize(
    ("settings", "size"),
    [
        ({}, Size(1, 1, 1, 2)),
        ({"tasks_per_node": "auto", "gpus_per_node": "auto"}, Size(1, 4, 4, 2)),
        ({"nodes": 2, "tasks_per_node": 2}, Size(2, 2, 2, 2)),
        ({"tasks_per_node": 6, "gpus_per_node": 0}, Size(1, 6, 0, 1)),
        ({"jobs_per_gpu": 2}, Size(1, 1, 1, 1)),
    ],
)
def test_a_rank_has_a_gpu_and_that_gpus_share_of_the_cores(settings, size):
    assert placing.fit(Settings(**settings), TWO_NODES, Sizing(1), may_shrink=False) == (size, None)


@pytest.mark.parametrize("may_shrink", [False, True])
@pytest.mark.parametrize("typed", [{"nodes": 3}, {"tasks_per_node": 5}, {"gpus_per_node": 8}])
def test_a_job_that_cannot_fit_is_refused_with_both_sizes(typed, may_shrink):
    settings = Settings(**typed)
    size = placing.fit(settings, TWO_NODES, Sizing(1, typed), may_shrink)[0]
    with pytest.raises(Refused, match=r"job 0 needs .*GPU.* Slurm job 7 has 2 node\(s\) with 4 GPU"):
        placing.require_room(Job(0, [], "", "held", size, settings), TWO_NODES)


def test_small_jobs_fill_one_node_before_they_take_another():
    running = [(needs([1]), ["b"])]
    assert placing.choose(needs([2]), TWO_NODES.nodes, running) == ["b"]
    assert placing.choose(needs([4]), TWO_NODES.nodes, running) == ["a"]
    assert placing.choose(needs([4, 4]), TWO_NODES.nodes, running) is None
    assert placing.choose(needs([3, 4]), TWO_NODES.nodes, running) == ["b", "a"]


@pytest.mark.parametrize("seed", range(20))
def test_no_node_is_given_out_beyond_what_it_has(seed):
    rng = random.Random(seed)
    nodes = {name: Node(4, rng.randint(0, 4)) for name in "abcd"}
    running = []
    for _ in range(100):
        if running and rng.random() < 0.4:
            running.pop(rng.randrange(len(running)))
        wanted = needs([rng.randint(1, 3) for _ in range(rng.randint(1, 3))])
        if names := placing.choose(wanted, nodes, running):
            assert len(set(names)) == len(wanted.gpus)
            running.append((wanted, names))
        for name, node in nodes.items():
            assert sum(each.gpus[names.index(name)] for each, names in running if name in names) <= node.gpus
