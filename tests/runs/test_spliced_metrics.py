"""What counts of the metrics that several attempts and fits have logged."""

import json

import pytest

import orchestrate
from orchestrate.runs import metrics


def log(folder, attempt, name, steps, value=None, fit=0):
    with metrics.file_of(folder, 0).open("a") as file:
        for step in steps:
            row = {"step": step, "metrics": {name: attempt if value is None else value}, "attempt": attempt}
            print(json.dumps(row | ({"fit": fit} if fit else {})), file=file)


def curve(folder, name):
    return dict(metrics.points(folder, name))


def test_a_restart_drops_the_dead_attempts_points(project):
    script = """
        import os, orchestrate
        is_first = os.environ["ORCHESTRATE_ATTEMPT"] == "0"
        for step in range(int(is_first), 20, 2):
            orchestrate.log(step=step, reward=900 if is_first else 10, **{"nan": 1} if is_first else {})
        assert not is_first
    """
    project.run("-l", "--script", project.write("s.py", script), "hydra.launcher.max_restarts=1")
    assert project.jobs("--at", "max")[0]["metrics"] == project.jobs()[0]["metrics"] == {"reward": 10}


def test_a_resume_keeps_what_came_before_its_checkpoint(tmp_path):
    log(tmp_path, 0, "loss", range(10))
    log(tmp_path, 0, "val", [3, 7])
    metrics.save_summary(tmp_path)
    log(tmp_path, 1, "loss", [5, 6])
    assert curve(tmp_path, "loss") == {0: 0, 1: 0, 2: 0, 3: 0, 4: 0, 5: 1, 6: 1}
    assert curve(tmp_path, "val") == {3: 0}


def test_the_latest_value_is_one_that_still_counts(tmp_path):
    log(tmp_path, 0, "loss", range(10))
    log(tmp_path, 0, "val", [3], 0.3)
    log(tmp_path, 0, "val", [7], 0.7)
    metrics.save_summary(tmp_path)
    for step in (5, 6):
        log(tmp_path, 1, "loss", [step])
        assert metrics.latest(tmp_path) == {"loss": 1, "val": 0.3}
        metrics.save_summary(tmp_path)


def test_each_attempt_is_cut_by_all_later_ones(tmp_path):
    log(tmp_path, 0, "loss", range(8))
    log(tmp_path, 1, "loss", range(6, 9))
    log(tmp_path, 2, "loss", [2])
    assert curve(tmp_path, "loss") == {0: 0, 1: 0, 2: 2}


def test_metrics_that_count_other_steps_drop_nothing(tmp_path):
    for attempt, steps, epochs in [(0, range(250), [0, 1]), (1, range(200, 400), [1, 2, 3])]:
        log(tmp_path, attempt, "parameters", [0])
        log(tmp_path, attempt, "loss", steps)
        log(tmp_path, attempt, "accuracy", epochs)
        log(tmp_path, attempt, "note", [None])
    assert list(curve(tmp_path, "loss").values()) == [0] * 200 + [1] * 200
    assert curve(tmp_path, "accuracy") == {0: 0, 1: 1, 2: 1, 3: 1}
    assert curve(tmp_path, "note") == {0: 0, 1: 1}


def test_an_attempt_may_add_to_the_step_at_which_the_last_one_stopped(tmp_path):
    log(tmp_path, 0, "loss", range(5))
    log(tmp_path, 1, "val", [4])
    log(tmp_path, 1, "loss", [5])
    assert list(curve(tmp_path, "loss")) == list(range(6))


def test_a_second_fit_follows_the_first_and_outlives_its_repetition(tmp_path):
    log(tmp_path, 0, "loss", [1, 2, 3], "first")
    log(tmp_path, 0, "loss", [1, 2], 20, fit=1)
    log(tmp_path, 1, "loss", [1, 2, 3], 11)
    log(tmp_path, 1, "loss", [3], 21, fit=1)
    assert curve(tmp_path, "loss") == {1: 11, 2: 11, 3: 11, 4: 20, 5: 20, 6: 21}


def test_a_search_sees_no_dead_points(tmp_path):
    watcher = metrics.Watcher(tmp_path, "loss")
    log(tmp_path, 0, "loss", [1, 3, 5])
    assert watcher.values() == [0, 0, 0]
    log(tmp_path, 1, "loss", [2])
    log(tmp_path, 1, "loss", [1], fit=1)
    assert watcher.values() == [0, 1, 1]


def test_odd_steps_and_huge_numbers_can_be_read(tmp_path):
    log(tmp_path, 0, "a", [[1, 5], {"epoch": 1}])
    log(tmp_path, 0, "b", [1], 10**400)
    assert curve(tmp_path, "a") == {0: 0, 1: 0}
    assert metrics.at(tmp_path, "max")["b"] == (1, float("inf"))
    with pytest.raises(TypeError, match="one number as the step"):
        orchestrate.log(step=(1, 5), loss=1)
