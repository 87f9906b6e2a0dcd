import json
import shutil

import pandas
import pytest
from harness import COLD, ROOT

import orchestrate

BODY = """
    for step in (1, 2, 2):
        orchestrate.log(step=step, accuracy=cfg.lr * step, lr=0)
    assert cfg.lr < 1 or os.path.exists("fixed"), "diverged"
    return {"loss": 1 - cfg.lr}
"""


@pytest.fixture
def here(project, monkeypatch):
    monkeypatch.chdir(project.path)
    for name in ("TEST_MARK", "CUDA_VISIBLE_DEVICES", "XDG_STATE_HOME", "ORCHESTRATE_LEASE_DIR"):
        monkeypatch.setenv(name, project.env[name])
    return project


def test_a_sweep_is_launched_read_and_resumed(here):
    app = here.app(BODY, "import orchestrate\nprint('imported')")
    overrides = ["+lr=1e-3,0.5,2", "+tag='<b>'", "+sizes=[1,2]", "+flag=true", "+same=${lr}", "+home=${oc.env:HOME}"]
    run = orchestrate.launch([*overrides], app=app, name="lr").wait(120)
    assert run.dir == orchestrate.Run().dir == orchestrate.Run("lr").dir == orchestrate.Run(run.dir).dir
    first, _, last = run.jobs
    assert (first.state, first.result, first.metrics["accuracy"]) == ("completed", {"loss": 0.999}, 0.002)
    assert (first.config["same"], first.config.home, first.dir) == (0.001, "${oc.env:HOME}", run.dir / "0")
    assert (last.failure.kind, last.failure["rank"], first.failure) == ("exception", 0, None)
    assert (run.best("accuracy").number, run.best("loss").number) == (1, 1)
    assert run.best("loss", mode="max").number != 1

    table = pandas.DataFrame(run.table())
    history = pandas.DataFrame(run.metrics())
    assert table["lr"].tolist() == [0.001, 0.5, 2]
    assert table["flag"].dtype == bool
    assert table["metric.lr"].sum() == 0
    assert table.groupby("sizes")["result.loss"].min().tolist() == [0.5]
    assert history[history["lr"] == 0.5][["step", "accuracy"]].to_numpy().tolist() == [[1, 0.5], [2, 1]]
    assert run._repr_html_().count("<tr>") == 4
    assert "2 completed, 1 failed" in repr(run)

    assert "diverged" in here.run("wait", code=1).err
    here.write("fixed", "")
    assert [job.state for job in run.resume().wait(120).jobs] == ["completed"] * 3
    here.run("wait", "lr")
    assert [(each["name"], each["states"]) for each in json.loads(here.run("list", "--json").out)] == [
        ("lr", {"completed": 3})
    ]


@pytest.mark.slow
def test_the_caller_is_left_as_it_was_and_the_run_outlives_it(here):
    here.write("waits.py", "import sys, time\nprint(*sys.argv[1:])\ntime.sleep(600)")
    caller = """
        import gc, os, signal, sys, threading, hydra, orchestrate
        from hydra.core.global_hydra import GlobalHydra

        def state():
            handlers = [signal.getsignal(each) for each in signal.valid_signals()]
            own = sys.path[:], sys.argv[:], dict(os.environ), os.getcwd(), gc.get_freeze_count()
            return own, handlers, GlobalHydra.instance().hydra, "torch" in sys.modules, os.listdir("/proc/self/fd")

        def launch():
            run = orchestrate.launch(["+a=1"], script="waits.py", args=["--a", "${a}", 2])
            run.table(), run.metrics(), run.jobs[0].config

        hydra.initialize(version_base=None)
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)  # As some servers do. A child's exit status is then lost.
        before = state()
        thread = threading.Thread(target=launch)
        thread.start()
        thread.join()
        try:
            orchestrate.launch(["x=1"], script="waits.py")
        except orchestrate.Refused as refusal:
            print(refusal)
        assert state() == before
        assert "torch" not in sys.modules
    """
    done = here.python(here.write("caller.py", caller))
    assert "Traceback" not in done.err
    assert done.out == "the config has no setting 'x'. To add it, write +x=1\n"
    follower = here.start("logs", "-f")
    follower.shows("--a 1 2")
    with pytest.raises(TimeoutError):
        orchestrate.Run().wait(0.2)
    with pytest.raises(orchestrate.Refused, match="list of numbers"):
        orchestrate.Run().cancel("00")
    assert orchestrate.Run().cancel().wait(60).jobs[0].state == "cancelled"
    follower.ends(1)


@pytest.mark.parametrize(
    ("call", "words"),
    [
        pytest.param(
            lambda: orchestrate.launch(["optimiser.lr=1", COLD]),
            "^the config has no setting.*Did you mean 'optimizer.lr'",
            marks=pytest.mark.long,
        ),
        (lambda: orchestrate.launch("lr=1"), "must be a list"),
        (lambda: orchestrate.launch(backend="cloud"), "local, slurm"),
        (lambda: orchestrate.launch(app="missing.py"), "no file missing.py"),
        (lambda: orchestrate.Run("nothing"), "no run has"),
    ],
)
def test_a_refusal_is_raised(here, call, words):
    with pytest.raises(orchestrate.Refused, match=words):
        call()


def test_a_run_of_format_1_opens(here):
    run = orchestrate.Run(shutil.copytree(ROOT / "tests/fixtures/run-format-1", here.path / "old"))
    assert [(job.config, job.state) for job in run.jobs] == [({"n": 0}, "completed"), ({"n": 1}, "failed")]
    assert run.table()[0].items() >= {"n": 0, "loss": 0.5, "result.n": 0}.items()


def test_detach_prints_the_folder_alone(here):
    done = here.run("-l", "--detach", "--app", here.app("pass", "print('imported')"))
    assert done.out == f"{orchestrate.Run().wait(60).dir}\n"
    assert "imported" in done.err


@pytest.mark.long
def test_a_caller_that_ignores_sigchld_still_gets_runs_and_refusals(project):
    caller = """
        import signal, orchestrate
        signal.signal(signal.SIGCHLD, signal.SIG_IGN)
        try:
            orchestrate.launch(["x=1"], script="empty.py")
        except orchestrate.Refused as refusal:
            print(refusal)
        print(orchestrate.launch(script="empty.py").wait().jobs[0].state)
    """
    project.write("empty.py", "")
    assert project.python(project.write("caller.py", caller)).out.splitlines() == [
        "the config has no setting 'x'. To add it, write +x=1",
        "completed",
    ]


@pytest.mark.long
def test_a_dict_of_overrides_arrives_with_its_types_and_a_job_has_its_logs_and_paths(here):
    body = """
        print("step 2/3")
        print("careful", file=sys.stderr)
        return omegaconf.OmegaConf.to_container(cfg.given), cfg.paths.out, cfg.paths.cwd, cfg.number
    """
    given = {"lr": 1e-5, "betas": (0.9, 1), "none": None, "flag": True, "texts": ["0.1", "a,b", "null", "it's \\", ""]}
    paths = {"out": "${hydra:runtime.output_dir}/ckpt", "cwd": "${hydra:runtime.cwd}", "broken": "${nowhere}"}
    overrides = {"+given": given, "+paths": paths, "+number": "${hydra:job.num}", "+n": orchestrate.sweep(["a", 1])}
    run = orchestrate.launch(overrides, app=here.app(body, "import omegaconf")).wait(120)
    job = run.jobs[1]
    assert job.result == [given | {"betas": [0.9, 1]}, job.config.paths.out, job.config.paths.cwd, job.config.number]
    assert (job.config.paths.out, job.config.paths.broken, job.config.n) == (f"{job.dir}/ckpt", "${nowhere}", 1)
    assert (job.progress.step, job.progress.total, job.stall, job.findings) == (2, 3, None, [])
    assert sorted(job.logs().splitlines()) == ["[rank 0] careful", "[rank 0] step 2/3"]
    assert job.logs(rank=0, tail=1) in ("careful\n", "step 2/3\n")
    assert len(orchestrate.launch(into=run, repeat={"given.lr": [1e-5, 0.1]}).wait(120).jobs) == 4


def test_a_function_is_no_app_and_an_object_no_value():
    with pytest.raises(orchestrate.Refused, match=r"not a function: .* Write app='.*test_api.py'"):
        orchestrate.launch(app=test_a_function_is_no_app_and_an_object_no_value)
    with pytest.raises(orchestrate.Refused, match="lr is a set"):
        orchestrate.launch({"lr": {1, 2}})
