"""Names that users' programs, or the run folders of released versions, refer to. All must stay importable."""

import pkgutil

import pytest

import orchestrate

IN_PICKLES = [
    "orchestrate.settings:LocalSettings",
    "orchestrate.settings:SlurmSettings",
    "orchestrate.hydra_hooks:_LazyNode",
    "orchestrate.cli.apps:run_task",
    # `resume` sends these to the copy of the package in a run's snapshot, which may be older.
    "orchestrate.backends.local.site:LocalRun",
    "orchestrate.backends.slurm.batch:BatchRun",
]
IN_CONFIGS = [
    "hydra_plugins.orchestrate_launcher:LocalLauncher",
    "hydra_plugins.orchestrate_launcher:SlurmLauncher",
    "orchestrate.training.trainer:train",
    *(f"orchestrate.training.data:{name}" for name in ("digits", "fashion_mnist")),
    *(f"orchestrate.training.models:{name}" for name in ("mlp", "cnn", "resnet")),
]


@pytest.mark.parametrize("name", IN_PICKLES + IN_CONFIGS)
def test_it_is_where_it_was(name):
    assert callable(pkgutil.resolve_name(name))


def test_the_public_names_are_these():
    training = {"Checkpoints", "init", "loader", "log", "rank_zero_first", "should_stop"}
    assert set(orchestrate.__all__) == training | {"Job", "Refused", "Run", "launch"}
    assert all(callable(getattr(orchestrate, name)) for name in orchestrate.__all__)
