"""Unchanged Lightning and Trainer programs keep their work."""

import signal

import pytest
from harness import stand_in_gpus, steps_of

import orchestrate

pytestmark = pytest.mark.slow


def launch_of(project, kinds, *more):
    return ["-l", "-n2", "--script", project.copy("stacks.py"), f"+kind={','.join(kinds)}", *more, "--", "${kind}"]


def losses(run, job):
    return [row["loss"] for row in run.metrics() if row["job"] == job and "loss" in row]


@pytest.mark.parametrize(
    "kinds",
    [["lightning", "forgetful_trainer"], pytest.param(["trainer", "forgetful_trainer"], marks=pytest.mark.long)],
)
@pytest.mark.timeout(900)
def test_they_save_at_ctrl_c_and_go_on_from_that_step(project, kinds):
    launch = project.start(*launch_of(project, kinds), env=stand_in_gpus(4) | {"CRAWL_S": "2"})
    for job in range(2):
        launch.shows(f"[job {job} rank 0] crawling", timeout=150)
    launch.send_signal(signal.SIGINT)
    assert launch.ends(130).err.count("and stopping") == 4
    assert "finished" not in launch.out
    assert [job["state"] for job in project.jobs()] == ["stopped"] * 2
    assert launch.err.count("frameworks=false") == 2

    project.write("go", "")
    said = project.run("resume", env=stand_in_gpus(4)).err
    done = project.run("logs")
    resumed = orchestrate.Run(project.status()["dir"])
    assert [steps_of(done, job) for job in range(2)] == [[list(range(1, 41))] * 2] * 2
    assert "went on from" not in said
    assert len(losses(resumed, 0)) == len(losses(resumed, 1)) == 40
    assert "lightning" in kinds or losses(resumed, 0) == losses(resumed, 1)


@pytest.mark.long
def test_turning_it_off_changes_no_number(project):
    project.write("go", "")
    done = project.run(*launch_of(project, ["trainer"], "+on=true,false", "hydra.launcher.frameworks=${on}"))
    on, off = (
        [line.split("] ")[1] for line in done.out.splitlines() if f"job {n} rank 0] {{'loss" in line] for n in (0, 1)
    )
    assert on == off
    assert len(on) == 40
    assert [bool(job["metrics"]) for job in project.jobs()] == [True, False]


@pytest.mark.long
def test_a_trainers_checkpoint_that_a_kill_has_cut_short_is_set_aside(project):
    launch = project.start(*launch_of(project, ["trainer"]), env={"CRAWL_S": "2"})
    launch.shows("crawling", timeout=150)
    launch.send_signal(signal.SIGINT)
    launch.ends(130)
    (state,) = project.path.glob("outputs/*/*/0/checkpoint-*/trainer_state.json")
    state.unlink()
    project.write("go", "")
    assert "which was set aside" in project.run("resume").err
