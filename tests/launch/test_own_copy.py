"""A submission runs the version of Orchestrate that made it, whatever happens to the installed one meanwhile."""

import shutil

import pytest
from harness import ROOT

pytestmark = [pytest.mark.new_interpreters, pytest.mark.slow]
SCRIPT = """
    import os, sys, time
    print("up")
    while not os.path.exists("go"):
        time.sleep(0.05)
    import orchestrate
    orchestrate.log(step=1, x=int(sys.argv[1]))
"""


@pytest.mark.parametrize("where", ["-l", pytest.param("-g", marks=[pytest.mark.cluster, pytest.mark.long])])
def test_an_upgrade_reaches_neither_the_jobs_that_wait_nor_a_stage(project, tmp_path, where):
    installed = tmp_path / "site-packages"  # No snapshot copies such a folder.
    for name in ("orchestrate", "hydra_plugins"):
        shutil.copytree(ROOT / name, installed / name)
    command = ["-m", "orchestrate", where, "--script", project.write("s.py", SCRIPT), "--detach"]
    env = {"PYTHONPATH": str(installed)}
    arguments = ["--", "${x}", "${job_dir}"]
    project.python(*command, "--name=a", "+x=1,2", "hydra.launcher.array_parallelism=1", *arguments, env=env)
    project.python(*command, "--name=b", "+x=3", "--after=a", *arguments, env=env)
    for folder in ("training", "job", "driver", "backends"):
        for path in (installed / "orchestrate" / folder).rglob("*.py"):
            path.write_text("raise SystemExit('this is the next version')")
    project.write("go", "")
    project.run("wait", "b")
    assert [job["metrics"]["x"] for name in "ab" for job in project.jobs(name)] == [1, 2, 3]
    first, second = project.path.glob("outputs/*/*/.orchestrate/orchestrate/*/orchestrate/engine.py")
    assert first.samefile(second)
