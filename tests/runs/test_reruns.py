"""What counts of a job's metrics once it has run again in its folder."""

import json

import pytest

from orchestrate.runs import files, metrics, reruns

OLD = """
    import orchestrate
    for acc in (0.98, 0.99):
        orchestrate.log(acc=acc)
    orchestrate.log(test_acc=0.99)
    orchestrate.log(step=1000, loss=0.01)
"""
NEW = "import orchestrate\nfor acc in (0.60, 0.61):\n    orchestrate.log(acc=acc)"
LAUNCH = ["-l", "--script", "s.py", "hydra.sweep.dir=run"]


def test_a_completed_job_that_runs_again_with_other_code_has_only_the_new_numbers(project):
    project.write("s.py", OLD)
    project.run(*LAUNCH, "-n2")
    project.write("s.py", NEW)
    project.run(*LAUNCH)
    for at, acc in (([], 0.61), (["--at=max"], 0.61), (["--at=mean:4"], 0.605)):
        (job,) = project.jobs("run", *at)
        assert job["metrics"] == {"acc": pytest.approx(acc)}
        assert job["warnings"] == []


@pytest.mark.parametrize("snapshot", ["auto", "false"])
@pytest.mark.parametrize(("is_edited", "best"), [(True, 0.61), (False, 0.99)])
def test_a_resume_keeps_values_without_a_step_unless_the_code_has_changed(project, is_edited, best, snapshot):
    project.write("s.py", "import os\nimport new, old")
    project.write("new.py", f"import os\nif os.path.exists('fixed'):\n    exec({NEW!r})\n    raise SystemExit")
    project.write("old.py", OLD + "    raise ValueError")
    project.run(*LAUNCH, f"hydra.launcher.snapshot={snapshot}", code=1)
    project.write("fixed", "")
    if is_edited:
        project.write("old.py", "")
    project.run("resume", "run")
    assert project.jobs("run", "--at=max")[0]["metrics"]["acc"] == best


def test_a_file_that_the_job_writes_in_the_project_is_no_new_code(project):
    script = """
        import os, time, orchestrate
        if not os.path.getsize("done.json"):
            orchestrate.log(step=1, loss=1)
        open("done.json", "w").write(str(time.time()))
    """
    project.write("s.py", script)
    project.write("done.json", "")
    for _ in range(2):
        project.run(*LAUNCH)
    assert project.jobs("run")[0]["metrics"] == {"loss": 1}


def log(folder, attempt, name, steps):
    """Each value is the number of its attempt."""
    with metrics.file_of(folder, 0).open("a") as file:
        for step in steps:
            print(json.dumps({"step": step, "metrics": {name: attempt}, "attempt": attempt}), file=file)


def rerun(folder, follows_completion=True, has_new_code=True, had_files=True):
    files.write(folder / "rerun-1.json", reruns.Rerun(1, follows_completion, has_new_code, had_files))


def values(folder):
    found = {}
    for row in metrics.history(folder):
        for name, value in row["metrics"].items():
            found.setdefault(name, []).append(value)
    return found


@pytest.mark.parametrize("steps", [[0, 1], [1, 2], [50, 100], [2000]])
def test_new_code_that_starts_anew_keeps_nothing_however_it_counts_its_steps(tmp_path, steps):
    log(tmp_path, 0, "loss", range(0, 1000, 10))
    log(tmp_path, 0, "test", [1000])
    rerun(tmp_path)
    log(tmp_path, 1, "loss", steps)
    assert values(tmp_path) == {"loss": [1] * len(steps)}
    assert metrics.latest(tmp_path) == {"loss": 1}


def test_new_code_whose_steps_show_a_resume_keeps_the_curves_and_replaces_a_final_value(tmp_path):
    log(tmp_path, 0, "loss", [1, 2, 3])
    log(tmp_path, 0, "val", [None, None])
    log(tmp_path, 0, "test", [None])
    rerun(tmp_path)
    log(tmp_path, 1, "loss", [4, 5])
    log(tmp_path, 1, "val", [None])
    log(tmp_path, 1, "test", [None])
    assert values(tmp_path) == {"loss": [0, 0, 0, 1, 1], "val": [0, 0, 1], "test": [1]}
    assert not metrics.cut_by_reruns(tmp_path).may_mix_code


def test_a_checkpoint_that_was_loaded_shows_a_resume(tmp_path):
    log(tmp_path, 0, "loss", [1, 2])
    rerun(tmp_path)
    with metrics.file_of(tmp_path, 0).open("a") as file:
        print(json.dumps({reruns.RESUMED: True, "metrics": {}, "attempt": 1}), file=file)
    log(tmp_path, 1, "test", [None])
    assert values(tmp_path) == {"loss": [0, 0], "test": [1]}


@pytest.mark.parametrize("had_files", [True, False])
def test_new_code_that_logs_nothing_may_have_found_its_work_done_only_if_there_were_files(tmp_path, had_files):
    log(tmp_path, 0, "loss", [1, 2])
    rerun(tmp_path, had_files=had_files)
    assert bool(values(tmp_path)) == had_files
    assert metrics.cut_by_reruns(tmp_path).may_mix_code == had_files


def test_the_same_code_replaces_what_it_logs_again_and_keeps_the_rest(tmp_path):
    log(tmp_path, 0, "loss", [1, 2])
    log(tmp_path, 0, "test", [None, None])
    rerun(tmp_path, has_new_code=False)
    log(tmp_path, 1, "test", [None, None])
    assert values(tmp_path) == {"loss": [0, 0], "test": [1, 1]}
