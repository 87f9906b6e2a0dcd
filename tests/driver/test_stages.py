"""`--after`, `--each`, and the code of an earlier job."""

import signal
from pathlib import Path

import pytest
from harness import wait_for
from stages import (
    check_the_manuals_study,
    note,
    start_the_manuals_study,
    states,
    study_with_a_failed_first_stage,
    waiter,
    write_version,
)

import orchestrate

slow = pytest.mark.slow
SCRIPT = """
    import os, sys, time, orchestrate
    while "--gate" in sys.argv and not os.path.exists("go"):
        time.sleep(0.05)
    print(sys.argv[2:])
    orchestrate.log(step=1, loss=float(sys.argv[1]))
"""


def printed(project, run):
    return [Path(job["logs"], "rank0.out").read_text().strip() for job in project.jobs(run)]


@pytest.mark.long
def test_the_manuals_study(project):
    start_the_manuals_study(project, "-l").ends()
    check_the_manuals_study(project)


@slow
@pytest.mark.long
def test_a_study_that_is_typed_at_once_survives_a_failure_and_a_killed_waiter(project):
    study_with_a_failed_first_stage(project, "-l")


@slow
def test_a_waiting_stage_is_seen_cancelled_and_resumed(project):
    project.run("-l", "--script", project.write("first.py", SCRIPT), "--detach", "--", "1", "--gate")
    project.write("second.txt", "seed=0,1")
    launch = ["-l", "--app", write_version(project, 1), "-c", "second.txt", "--after=first"]
    assert "sede" in project.refused(*launch, "sede=1")
    assert not (project.path / "outputs/second").exists()
    attached = project.start(*launch)
    attached.shows("which is still running")
    project.write("second.txt", "seed=5")
    write_version(project, 2)
    assert [(job["state"], job["note"]) for job in project.jobs("second")] == [("pending", note(project, "second"))] * 2
    assert "second: it waits for outputs/first/" in project.run("list").out
    attached.send_signal(signal.SIGINT)
    attached.ends(130)
    assert states(project, "second") == ["cancelled"] * 2
    assert "cancelled" in project.run("wait", "second", code=1).err

    project.run("resume", "second", "--detach")
    first_waiter = waiter(project, "second")
    project.run("cancel", "second")
    assert states(project, "second") == ["cancelled"] * 2
    first_waiter.wait(10)
    rivals = [project.start("resume", "second") for _ in range(2)]
    refused = wait_for(lambda: next((each for each in rivals if each.poll() is not None), None))
    assert "is live" in refused.ends(2).err
    (resumed,) = set(rivals) - {refused}
    resumed.shows("it waits for")
    follower = project.start("logs", "-f", "second")
    follower.shows("it waits for")
    project.write("go", "")
    assert resumed.ends().out.count("up") == follower.ends().out.count("up") == 2
    jobs = project.jobs("second")
    assert [(job["result"], job["metrics"]["score"], job["attempts"]) for job in jobs] == [
        ([1, 0], 1, 1),
        ([1, 0], 1.1, 1),
    ]


@slow
@pytest.mark.long
def test_each_of_a_finished_run_through_the_api(project, monkeypatch):
    monkeypatch.chdir(project.path)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    script = project.write("s.py", SCRIPT)
    first = orchestrate.launch(["+x=3,nan,oops,1,2", "+tied=false"], script=script, args=["${x}"], name="first").wait()
    args = ["0", "${parent_dir}/a b", "${if:${parent:tied},--tied}", "${if:${on},--on}", "x${if:${on},1}${parent:x}"]
    launch = {"script": script, "args": args, "each": first, "by": "loss:min"}
    second = orchestrate.launch(["+on=true,false"], **launch, top=1, name="second").wait()
    best = first.jobs[3].dir
    assert printed(project, "second") == [str([f"{best}/a b", "--on", "x11"]), str([f"{best}/a b", "x1"])]
    orchestrate.launch(["+on=true,false"], **launch, top=2, into=second).wait()
    assert [(row["parent.x"], row["on"]) for row in second.table()] == [(1, True), (1, False), (2, True), (2, False)]
    assert "| parent.x | n | loss ↓ |" in second.markdown(group="on")
    orchestrate.launch(from_job=second.jobs[2], name="again").wait()
    assert printed(project, "again") == printed(project, "second")[2:3]
    with pytest.raises(orchestrate.Refused, match="Did you mean 'tied'"):
        orchestrate.launch(script=script, args=["${parent:tide}"], each=first)


@pytest.mark.long
def test_searches_are_stages_too_and_configs_outside_the_project_are_kept(project, monkeypatch):
    project.write("conf/config.yaml", "defaults: [model: a, _self_]\nx: 0.0\ngate: null")
    for name, width in (("conf/model/a", 1), ("conf/model/b", 2), ("more/model/c", 3)):
        project.write(f"{name}.yaml", f"width: {width}")
    body = "while cfg.gate and not os.path.exists(cfg.gate): time.sleep(0.05)\nreturn cfg.model.width + cfg.x"
    app = project.path / project.app(body, name="src/app.py")
    app.write_text(app.read_text().replace("hydra.main(", "hydra.main('../conf', 'config', "))
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(project.path)
    search = {"app": app, "maximize": "result", "pruner": "none"}
    first = orchestrate.launch(["x=interval(0,1)", "model=a,b", "gate=go"], search=4, **search)
    second = orchestrate.launch(["model=${parent:model}", "x=${parent:x}"], app=app, each=first, name="second")
    third = orchestrate.launch(
        ["x=interval(0,1)", "model=c"], search=2, **search, after=second, config_dir="more", name="third"
    )
    assert "cancelled" in repr(third.cancel())
    assert "waits for" in repr(third.resume())
    for path in project.path.glob("*/model/*.yaml"):
        path.write_text("width: 100")
    project.write("go", "")
    assert [int(job.result) for job in third.wait(200).jobs] == [3, 3]
    assert [job.result for job in second.jobs] == [job.result for job in first.jobs]
    assert {job.config.model.width for job in second.jobs} == {1, 2}


@pytest.mark.long
def test_a_stage_that_is_refused_when_its_time_comes_says_why(project):
    launch = ["-l", "--script", project.write("s.py", SCRIPT), "--detach"]
    project.run(*launch, "--name=first", "--", "1", "--gate")
    tell = "hydra.launcher.notify='cat > told'"
    project.run(*launch, "--name=second", "--each=first", "--top=1", "--by=los", tell, "--", "1", "${parent_dir}")
    project.write("go", "")
    assert "Did you mean 'loss'" in project.run("wait", "second", code=1).err
    assert project.status("second")["stage"]["state"] == "failed"
    wait_for(lambda: (project.path / "told").exists() and "could not start" in (project.path / "told").read_text())


@slow
def test_old_jobs_run_again_with_their_own_code_which_is_stored_once(project):
    project.run("-l", "--app", write_version(project, 1), "--name=lone", "lr=2")
    project.run("-l", "--app", write_version(project, 2), "--name=two", "lr=3,4", "seed=1")
    write_version(project, 3)
    (project.path / "train.py").unlink()
    project.run("-l", "--from=lone/0", "--same-code", "seed=2", "--name=again")
    project.run("-l", "--from=two/0", "--from=two/1", "--same-code", "base=7", "--into=again")
    found = [(job["result"], job["metrics"]["score"]) for job in project.jobs("again")]
    assert found == [([1, 0], 2.2), ([2, 7], 103.1), ([2, 7], 104.1)]
    assert "-VERSION = 1" in project.run("diff", "lone", "again/1").out
    launches = Path(project.status("again")["dir"], ".orchestrate/launches")
    assert [
        len({path.stat().st_ino for path in launches.glob(f"*/code/*/{name}")}) for name in ("train.py", "lib.py")
    ] == [1, 2]
    assert not [path for path in (project.path / "outputs").rglob("*") if path.is_symlink()]

    assert "differ in their code" in project.refused("-l", "--from=lone/0", "--from=two/0", "--same-code")
    next(launches.glob("0/code/*/lib.py")).write_text("VERSION = 9")
    assert "lib.py" in project.refused("-l", "--from=again/0", "--same-code")
