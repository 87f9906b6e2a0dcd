"""A training that release 6a3dd21 has interrupted resumes under today's code.

Without that commit in the history, `checkout` skips and says why, or fails if REQUIRE_HISTORY is set.
"""

import pytest
from harness import PROGRAMS, checkout

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return checkout("6a3dd21", tmp_path_factory.mktemp("release"))


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_it_resumes_exactly(job, release, framework):
    training = job("script", file=str(PROGRAMS / "two_frameworks.py"), arguments=[framework])
    assert "saved at step 6" in training.attempt(release=str(release))["output"]
    assert (training.folder / "stopped-0.state").exists()
    resumed = training.attempt()
    assert "resuming after step 6" in resumed["output"]
    assert "resumed step 5" not in resumed["output"]
    assert "equal: True" in resumed["output"]
    assert resumed["warnings"] == []


@pytest.mark.long
@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_so_does_its_run_under_the_resume_command(project, release, framework):
    launch = ["-l", "--script", project.copy("two_frameworks.py"), "hydra.launcher.snapshot=false", "--", framework]
    project.python(release / "launch.py", *launch, code=1)
    assert list(project.path.glob("outputs/*/*/0/stopped-0.state"))
    done = project.run("resume")
    assert "resuming after step 6" in done.err
    assert "resumed step 5" not in done.out
    assert "equal: True" in done.out
    assert project.jobs()[0]["warnings"] == []
