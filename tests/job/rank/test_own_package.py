"""A job runs its submission's copy of our package, also where the project is a checkout that is then edited."""

import os
import shutil
import sys
import time

import pytest
from harness import ROOT, log_of, verdict_of

from orchestrate.job.guard.project.snapshot_files import SnapshotFiles
from orchestrate.job.view.snapshot import Snapshot

BODY = """
    while not os.path.exists("go"):
        time.sleep(0.02)
    import mine, orchestrate.console.tables as late
    child = "import mine, orchestrate; print(mine.V, orchestrate.__file__)"
    subprocess.run([sys.executable, "-c", child], check=True)
    print(mine.V, late.__file__)
    if cfg.case == "reads":
        subprocess.run("cat orchestrate/engine.py > /dev/null", shell=True, check=True)
    else:
        late.no_such_name
"""


@pytest.mark.slow
def test_an_edit_of_the_checkout_reaches_no_rank_and_no_child_and_fails_no_job(project):
    for name in ("orchestrate", "hydra_plugins"):
        shutil.copytree(ROOT / name, project.path / name)
    project.write("mine.py", "V = 'old'")
    app = project.app(BODY, "import subprocess")
    sweep = ["+case=reads,raises", "+warm=true,false", "hydra.launcher.warm_start=${warm}"]
    launch = project.spawn(
        sys.executable,
        "-m",
        "orchestrate",
        "-l",
        "--detach",
        "--app",
        app,
        *sweep,
        env={"PYTHONPATH": str(project.path)},
    )
    launch.ends()
    for path in [project.path / "mine.py", *(project.path / "orchestrate").rglob("*.py")]:
        path.write_text("raise SystemExit('an edited file has run')")
    project.write("go", "")
    project.run("wait", code=1)

    jobs = project.jobs()
    (copy,) = project.path.glob("outputs/*/*/.orchestrate/orchestrate/*/orchestrate")
    for job in jobs:
        assert log_of(job, "rank0.out").splitlines() == [f"old {copy}/__init__.py", f"old {copy}/console/tables.py"]
    assert [job["failure"] for job in jobs[:2]] == [None, None]
    for job in jobs[2:]:
        frames = [line for line in verdict_of(job)["detail"].splitlines() if line.startswith("  File ")]
        assert [frame.split('"')[1] for frame in frames] == [str(project.path / app)]


@pytest.mark.parametrize(
    ("name", "is_an_edit"), [("lib/a.py", True), ("run/.orchestrate/orchestrate/0f/orchestrate/a.py", False)]
)
def test_a_copy_that_resume_has_made_in_another_project_is_no_edit_of_that(tmp_path, name, is_an_edit):
    (tmp_path / "setup.py").touch()
    (tmp_path / name).parent.mkdir(parents=True)
    (tmp_path / name).touch()
    launched = time.time() + 10
    os.utime(tmp_path / name, (launched + 10, launched + 10))
    assert SnapshotFiles(Snapshot({})).is_edited_in_another_project(str(tmp_path / name), launched) == is_an_edit
