"""Here the edits come from another host than the job's, so its kernel hears nothing of them."""

import sys

import edited_projects
import pytest

pytestmark = pytest.mark.cluster
MORE = [pytest.param(way, seed, 6, marks=pytest.mark.long) for way in ("app", "script", "exec") for seed in (1, 2)]


@pytest.mark.parametrize(("way", "seed", "jobs"), [("exec", 0, 2), *MORE])
def test_no_change_reaches_a_queued_job(project, way, seed, jobs):
    edited_projects.campaign(project, way, seed, ["-g"], jobs, python=sys.executable, pause_s=1)
