import os
import signal

import pytest
from harness import Project
from hydra.core.plugins import Plugins

Plugins.instance()  # Hydra's own fixtures save and restore its singletons, so these must exist first
if signal.getsignal(signal.SIGHUP) is signal.SIG_IGN:  # under nohup, which each launch would inherit and respect
    signal.signal(signal.SIGHUP, lambda *_: None)


@pytest.fixture
def project(tmp_path):
    """Every test that uses it also checks that no process is left."""
    made = Project(tmp_path / "project")
    yield made
    made.close()


@pytest.fixture(scope="module")
def shared_project(tmp_path_factory):
    made = Project(tmp_path_factory.mktemp("project"))
    yield made
    made.close()


def pytest_runtest_setup(item):
    if item.get_closest_marker("cluster") and "TEST_CLUSTER" not in os.environ:
        reason = "needs the test cluster: run `make test-cluster` as root on Debian"
        pytest.fail(reason) if os.environ.get("REQUIRE_CLUSTER") else pytest.skip(reason)
    if item.get_closest_marker("gpu"):
        import torch

        if torch.cuda.device_count() < item.get_closest_marker("gpu").kwargs.get("count", 1):
            pytest.skip("needs CUDA devices")
