"""Unchanged Lightning and Trainer programs keep their work."""

import re
import signal

import pytest
from harness import PROGRAMS
from variants import long

import orchestrate
from orchestrate.runs import metrics
from orchestrate.runs.folder import RunFolder

pytestmark = pytest.mark.slow


def launch_of(project, kinds, *more):
    return ["-l", "-n2", "--script", project.copy("stacks.py"), f"+kind={','.join(kinds)}", *more, "--", "${kind}"]


@pytest.mark.parametrize("kind", ["lightning", *long("trainer", "forgetful_trainer")])
@pytest.mark.timeout(900)
def test_it_saves_at_ctrl_c_and_resumes_with_the_losses_of_an_unbroken_job(project, job, kind):
    launch = project.start(*launch_of(project, [kind]), env={"CRAWL_S": "2"})
    launch.shows("[rank 0] crawling", timeout=150)
    launch.send_signal(signal.SIGINT)
    assert launch.ends(130).err.count("and stopping") == 2
    assert "finished" not in launch.out
    assert project.jobs()[0]["state"] == "stopped"
    assert launch.err.count("frameworks=false") == 1

    project.write("go", "")
    assert "resuming after step" in project.run("resume").err
    logs = project.run("logs").out
    for rank in range(2):
        assert re.findall(rf"\[rank {rank}\] step (\d+)", logs) == [str(step) for step in range(1, 41)]
    losses = [row["loss"] for row in orchestrate.Run(project.status()["dir"]).metrics() if "loss" in row]
    unbroken = job("script", file=str(PROGRAMS / "stacks.py"), arguments=[kind], ranks=2)
    unbroken.folder.mkdir()
    (unbroken.folder / "go").touch()
    assert unbroken.attempt()["error"] is None
    assert len(losses) == 40
    assert losses == [loss for _, loss in metrics.points(RunFolder(unbroken.folder).metrics(0), "loss")]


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
    project.run(*launch_of(project, ["trainer"]), env={"DIES_IN_SAVE": "steps"}, code=1)
    project.write("go", "")
    assert "checkpoint-5, which was set aside" in project.run("resume").err
    assert list(project.path.glob("outputs/*/*/0/partial-checkpoint-5-*/model.safetensors"))


@pytest.mark.long
def test_an_interruptions_checkpoint_that_a_kill_has_cut_short_is_named_and_removed(project):
    launch = project.start(*launch_of(project, ["trainer"]), env={"CRAWL_S": "2", "DIES_IN_SAVE": "no"})
    launch.shows("crawling", timeout=150)
    launch.send_signal(signal.SIGINT)
    launch.ends(130)
    (aside,) = project.path.glob("outputs/*/*/0/stopped-*/checkpoint-*/model.safetensors")
    project.write("go", "")
    assert "so that save is lost" in project.run("resume").err
    assert not aside.parents[1].exists()
