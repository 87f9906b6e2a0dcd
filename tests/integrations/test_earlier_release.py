"""A training that release 6a3dd21 has interrupted resumes under today's code."""

import subprocess

import pytest
from harness import ROOT

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("framework", ["lightning", "trainer"])
def test_it_resumes_exactly(project, tmp_path, framework):
    (release := tmp_path / "release").mkdir()
    subprocess.run(["git", "-C", ROOT, "archive", "6a3dd21", "-o", tmp_path / "release.tar"], check=True)
    subprocess.run(["tar", "-xf", tmp_path / "release.tar", "-C", release], check=True)
    launch = ["-l", "--script", project.copy("two_frameworks.py"), "hydra.launcher.snapshot=false", "--", framework]
    project.python(release / "launch.py", *launch, code=1)
    assert list(project.path.glob("outputs/*/*/0/stopped-0.state"))
    done = project.run("resume")
    assert "resuming after step 6" in done.err
    assert "resumed step 5" not in done.out
    assert "equal: True" in done.out
    assert project.jobs()[0]["warnings"] == []
