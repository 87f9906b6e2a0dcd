"""A folder that held another run, or other files, when a run was launched into it."""

import shutil

import pretend
import pytest
from harness import wait_for

from orchestrate.runs import ledger, status
from orchestrate.runs.folder import RunFolder

SAVES_LATE = """
    import os, signal, sys, time
    signal.signal(signal.SIGTERM, lambda *_: open("told", "w").close())
    open(f"up-{sys.argv[1]}", "w").write(str(os.getpid()))
    while not os.path.exists(f"go-{sys.argv[1]}"):
        time.sleep(0.05)
    os.makedirs(sys.argv[2], exist_ok=True)
    open(f"{sys.argv[2]}/{sys.argv[1]}", "w").close()
"""


@pytest.mark.slow
@pytest.mark.parametrize("remove", [shutil.rmtree, lambda path: path.rename(path.with_name("moved"))], ids=["rm", "mv"])
def test_the_jobs_of_a_run_that_is_gone_leave_the_next_run_in_its_folder_alone(project, remove):
    launch = ["-l", "--script", project.write("s.py", SAVES_LATE), "hydra.sweep.dir=run", "--detach"]
    arguments = ["hydra.launcher.array_parallelism=1", "--", "${who}", "${job_dir}"]
    project.run(*launch, "+who=old,waiting", *arguments)
    wait_for((project.path / "up-old").exists)
    old = set(project.processes())
    remove(project.path / "run")
    wait_for((project.path / "told").exists)
    project.run(*launch, "+who=new,next", *arguments)
    wait_for(lambda: not old & set(project.processes()), "the old run's processes to end", 30)
    for who in ("old", "new", "next"):
        project.write(f"go-{who}", "")
    project.run("wait", "run")
    assert sorted(path.name for path in project.path.glob("run/?/[a-z]*")) == ["new", "next"]


def test_an_owner_writes_no_verdict_into_a_run_that_has_replaced_its_own(tmp_path):
    old = pretend.new_run(tmp_path / "run")
    jobs = pretend.submit(old, pretend.job(0), pretend.job(1))
    assert not old.is_gone()
    shutil.rmtree(old.path)
    new = pretend.new_run(tmp_path / "run")
    pretend.begin(new, pretend.submit(new, pretend.job(0), pretend.job(1))[0])
    for job in jobs:
        ledger.end_own(old, job, status.CANCELLED)
    assert old.is_gone()
    assert not RunFolder(old.path).is_gone()
    assert [each.verdict for each in status.read_all(new).values()] == [None, None]


@pytest.mark.long
def test_files_in_a_new_jobs_folder_and_a_folder_for_several_jobs_get_a_warning(project):
    launch = ["-l", "--app", project.app("pass"), "+n=0,1", "--dry-run"]
    project.write("used/1/last.ckpt", "")
    assert "there are files in used/1 already" in project.run(*launch, "hydra.sweep.dir=used").err
    assert "several jobs share the folder" in project.run(*launch, "hydra.sweep.subdir=one").err
    assert "warning" not in project.run(*launch, "hydra.sweep.dir=new").err


@pytest.mark.slow
def test_a_search_keeps_a_journal_that_is_not_its_own(project):
    project.write("results/optuna-journal.log", "mine")
    search = ["-l", "--app", project.app("return 1"), "--search=1", "--maximize=result", "+x=0,1"]
    assert "is not this run's" in project.refused(*search, "hydra.sweep.dir=results")
    assert (project.path / "results/optuna-journal.log").read_text() == "mine"
