import subprocess

import pytest
from harness import slurm, wait_for


@pytest.fixture(autouse=True)
def empty_cluster(request):
    """These tests take turns on one cluster, and none may leave a job on it."""
    yield
    try:
        wait_for(lambda: not slurm("squeue", "-h"), "the queue to empty", 40)
    finally:
        subprocess.run(["scancel", "--me"], check=False)
