import pytest

from orchestrate.backends.local.sizing import Machine, fit
from orchestrate.backends.protocol import Sizing
from orchestrate.backends.slurm.backend import SlurmBackend
from orchestrate.runs.records import Size
from orchestrate.runs.settings import Settings
from orchestrate.util.errors import Refused

CONF = {"tasks_per_node": "auto", "gpus_per_node": "auto"}
CLUSTER = {"nodes": 4, "tasks_per_node": 8, "gpus_per_node": 8}


@pytest.mark.parametrize(
    ("keys", "gpus", "idle", "jobs", "size"),
    [
        (CONF, 0, 0, 1, (2, 0, 8)),
        (CONF, 4, 4, 1, (4, 4, 4)),
        (CONF, 4, 3, 1, (3, 3, 5)),
        (CONF | {"gpus_per_node": 0}, 4, 4, 1, (2, 0, 8)),
        (CONF | {"gpus_per_node": 2}, 4, 4, 1, (2, 2, 8)),
        ({}, 4, 4, 1, (1, 1, 16)),
        ({}, 4, 4, 100, (1, 1, 4)),
        ({"jobs_per_gpu": 2}, 4, 4, 100, (1, 1, 2)),
        ({"gpus_per_node": 4}, 4, 4, 1, (1, 4, 16)),
        ({"tasks_per_node": 2, "gpus_per_task": 2}, 4, 4, 1, (2, 4, 8)),
        ({"tasks_per_node": 64}, 0, 0, 1, (64, 0, 1)),
        ({"tasks_per_node": 2}, 0, 0, 100, (2, 0, 1)),
    ],
)
def test_local_sizes(keys, gpus, idle, jobs, size):
    settings = Settings.checked(keys)
    assert fit(settings, Machine(16, gpus, idle), Sizing(jobs, keys)) == (Size(1, *size), None)


@pytest.mark.parametrize(
    ("keys", "typed", "gpus", "size"),
    [
        (CLUSTER, {}, 0, (2, 0)),
        (CLUSTER, {}, 2, (2, 2)),
        (CLUSTER, {}, 16, (8, 8)),
        (CLUSTER, {"tasks_per_node": 3}, 4, (3, 3)),
        (CLUSTER, {"tasks_per_node": 3}, 8, (3, 3)),
        ({"nodes": 4, "gpus_per_node": 8}, {}, 2, (1, 2)),
        ({"nodes": 4, "tasks_per_node": 8}, {}, 0, (2, 0)),
        ({"tasks_per_node": 4}, {}, 0, (4, 0)),
    ],
)
def test_an_experiment_files_size_is_fitted(keys, typed, gpus, size):
    settings = Settings.checked(keys | typed)
    found, _ = fit(settings, Machine(16, gpus, gpus), Sizing(1, typed, keys.keys() - typed.keys()))
    assert (found.nodes, found.tasks_per_node, found.gpus_per_node) == (1, *size)


@pytest.mark.parametrize(
    ("keys", "size"),
    [
        ({}, (1, 0)),
        (CONF, (1, 1)),
        (CONF | {"tasks_per_node": 4}, (4, 4)),
        (CONF | {"gpus_per_node": 8}, (8, 8)),
        (CONF | {"gres": "shard:1,gpu:a100:4"}, (4, 4)),
        ({"tasks_per_node": 2, "gres": "gpu:2"}, (2, 2)),
        ({"gres": "gpu:a100"}, (1, 1)),
        ({"tasks_per_node": 2, "gpus_per_task": 2}, (2, 4)),
    ],
)
def test_cluster_sizes(keys, size):
    assert SlurmBackend().size(Settings.checked(keys), Sizing(1))[0] == Size(1, *size)


def test_gpus_must_divide_evenly():
    with pytest.raises(Refused, match="divided evenly"):
        SlurmBackend().size(Settings.checked({"tasks_per_node": 2, "gpus_per_node": 3}), Sizing(1))[0]
