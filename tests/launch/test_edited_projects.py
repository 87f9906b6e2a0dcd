import sys

import edited_projects
import pytest
from laptop import laptop_in

WAYS = ["app", "script", "exec"]
SEEDS = [0, *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 20))]


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("way", WAYS)
def test_no_change_reaches_a_queued_job(project, way, seed):
    edited_projects.campaign(project, way, seed, ["-l"], python=sys.executable)


@pytest.mark.long
@pytest.mark.parametrize("seed", [1, 2, 3])
@pytest.mark.parametrize("way", WAYS)
def test_nor_on_another_host(tmp_path, way, seed):
    with laptop_in(tmp_path) as laptop:
        edited_projects.campaign(laptop, way, seed, ["-l", "--on", "box"], 8, laptop.there, sys.executable)
