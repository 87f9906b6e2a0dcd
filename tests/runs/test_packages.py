import shutil
import sys

import pytest
from harness import wait_for

TRAIN = """
    import os, pathlib, sys, time, orchestrate
    orchestrate.log(step=0, score=1)
    pathlib.Path("started").touch()
    while not os.path.exists("go"):
        time.sleep(0.02)
    sys.exit(os.path.exists("fails"))
"""


def install(folder, version):
    shutil.rmtree(folder, ignore_errors=True)
    (folder / f"table-{version}.dist-info").mkdir(parents=True)


@pytest.mark.parametrize("way", ["--script", pytest.param("--exec", marks=pytest.mark.long)])
def test_an_upgrade_in_the_middle_of_a_sweep_shows_in_diff_and_in_the_tables(project, tmp_path, way):
    """The shell script has packages that the launcher never sees."""
    install(packages := tmp_path / "site-packages", "1.0")
    program = project.write("train.py", TRAIN)
    env = {"PYTHONPATH": str(packages)}
    if way == "--exec":
        program = project.write("run.sh", f"#!/bin/sh\nPYTHONPATH={packages} {sys.executable} train.py")
        env = {}
        (project.path / program).chmod(0o755)
    sweep = ["+seed=0,1", "hydra.launcher.array_parallelism=1", "hydra.sweep.dir=run"]
    project.run("-l", "--detach", way, program, *sweep, env=env)
    wait_for((project.path / "started").exists)
    install(packages, "2.0")
    project.write("go", "")
    project.run("wait")
    assert 'table: "1.0" -> "2.0"' in project.run("diff", "run/0", "run/1").out
    assert "mixes package versions (table)" in project.run("status", "--group", "--markdown").out
    if way == "--script":
        assert [len(job["warnings"]) for job in project.jobs()] == [0, 1]
        assert "table 1.0 to 2.0" in project.run("status", "--markdown").out


@pytest.mark.long
def test_a_job_that_resumes_after_an_upgrade_shows_both_versions(project, tmp_path):
    install(packages := tmp_path / "site-packages", "1.0")
    for name in ("go", "fails"):
        project.write(name, "")
    env = {"PYTHONPATH": str(packages)}
    project.run("-l", "--script", project.write("train.py", TRAIN), "+n=0,1", "hydra.sweep.dir=run", env=env, code=1)
    install(packages, "2.0")
    (project.path / "fails").unlink()
    project.run("resume", "--job=1", env=env)
    assert 'table: "1.0" -> "1.0, then 2.0"' in project.run("diff", "run/0", "run/1").out
