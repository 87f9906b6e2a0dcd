import gc
import os
import signal

import pytest
from harness import Project, QuickProject
from hydra.core.plugins import Plugins

Plugins.instance()  # Hydra's own fixtures save and restore its singletons, so these must exist first
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup, which each launch would inherit and respect
    signal.signal(signal.SIGHUP, lambda *_: None)
if "TEST_CLUSTERS" in os.environ:  # Each of pytest's workers has a cluster to itself.
    own = os.environ["TEST_CLUSTERS"].split()[int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))]
    os.environ |= {"TEST_CLUSTER": own, "SLURM_CONF": f"{own}/slurm.conf"}


@pytest.fixture
def project(tmp_path, request):
    """Every test that uses it also checks that no process is left."""
    kind = Project if request.node.get_closest_marker("new_interpreters") else QuickProject
    made = kind(tmp_path / "project")
    yield made
    made.close()


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    made = QuickProject(tmp_path_factory.mktemp("project"))
    yield made
    made.close()


@pytest.hookimpl(wrapper=True)
def pytest_collection():
    """The imports make a million objects and no garbage."""
    gc.disable()
    try:
        return (yield)
    finally:
        gc.freeze()
        gc.enable()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """The tests of a file that share a launched run go to one worker. All others are dealt out singly.

    Those that have a time limit of their own are the longest. They go first, so that the workers end together.
    """
    items.sort(key=lambda item: not item.get_closest_marker("timeout"))
    for item in items:
        if "ask" in item.fixturenames:  # Its server has imported the frameworks.
            item.add_marker(pytest.mark.xdist_group("fits"))
        elif "shared_project" in item.fixturenames:
            item.add_marker(pytest.mark.xdist_group(f"{item.path.parent.name}-{item.path.stem}"))


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and "TEST_CLUSTER" not in os.environ:
        reason = "needs the test cluster: run `make test-cluster` as root on Debian"
        pytest.fail(reason) if os.environ.get("REQUIRE_CLUSTER") else pytest.skip(reason)
    if item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < item.get_closest_marker("gpu").kwargs.get("count", 1):
            pytest.skip("needs CUDA devices")
