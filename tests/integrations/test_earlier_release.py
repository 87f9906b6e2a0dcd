"""A training that release 6a3dd21 has interrupted resumes under today's code.

Without that commit in the history, `checkout` skips and says why, or fails if REQUIRE_HISTORY is set.
"""

import pytest
from harness import checkout

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_it_resumes_exactly(project, tmp_path_factory, framework):
    release = checkout("6a3dd21", tmp_path_factory.mktemp("release"))
    launch = ["-l", "--script", project.copy("two_frameworks.py"), "hydra.launcher.snapshot=false", "--", framework]
    project.python(release / "launch.py", *launch, code=1)
    assert list(project.path.glob("outputs/*/*/0/stopped-0.state"))
    done = project.run("resume")
    assert "resuming after step 6" in done.err
    assert "resumed step 5" not in done.out
    assert "equal: True" in done.out
    assert project.jobs()[0]["warnings"] == []
