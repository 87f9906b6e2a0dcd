import shlex
import signal
from pathlib import Path

import optuna
import psutil
import pytest
from harness import COLD, log_of, stand_in_gpus
from hydra.core.override_parser.overrides_parser import OverridesParser
from pretend_search import PretendSearch, study_in

from orchestrate.studies.search.space import Space
from orchestrate.util.errors import Refused

pytestmark = pytest.mark.slow
PATTERN = r"hydra.launcher.metric_patterns='step (?P<step>\d+) score (?P<score>\S+)'"
ONE_SLOT = "hydra.launcher.array_parallelism=1"
SPACE = "+x=interval(0,1)"


def search(project, trials, *more, where="-l"):
    script = ["--script", project.copy("trial.py"), "--", "${x}", "${job_dir}"]
    return [where, "--search", trials, "--maximize", "score", PATTERN, *more, *script]


def states(project):
    return [job["state"] for job in project.jobs()]


@pytest.mark.parametrize("where", ["-l", pytest.param("-g", marks=[pytest.mark.cluster, pytest.mark.long])])
def test_weak_trials_are_pruned_on_all_ranks_and_the_best_is_named(project, tmp_path, where):
    # One slot and a seed repeat a search. One in this process tells which trials are weak, and only pruning ends those.
    weak = [trial.number for trial in PretendSearch(tmp_path / "first", 4).play() if trial.state.name == "PRUNED"]
    for number in weak:
        project.write(f"hold-{number}", "")
    said = project.run(*search(project, 4, SPACE, ONE_SLOT, "-n2", where=where)).err
    jobs = project.jobs()
    found = study_in(project.status()["dir"])
    pruned = [jobs[number] for number in weak]
    assert weak
    assert states(project) == ["pruned" if number in weak else "completed" for number in range(4)]
    assert len(found.trials) == 4
    assert all("step 9" not in log_of(job, f"rank{rank}.out") for job in pruned for rank in (0, 1))
    assert shlex.split(said.splitlines()[-1]) == [f"+x={found.best_params['x']}"]
    assert project.run("wait").err.endswith(said.splitlines()[-1] + "\n")
    project.run("resume")
    assert project.jobs() == jobs


def test_a_killed_search_goes_on_as_one_that_was_never_stopped(project, tmp_path):
    whole = [trial.params for trial in PretendSearch(tmp_path / "whole", 6, pruner="median").play()]
    project.write("hold-1", "")
    launch = project.start(*search(project, 6, SPACE, ONE_SLOT, "--pruner=median"))
    launch.shows("[job 1 rank 0] step 8")
    launch.send_signal(signal.SIGKILL)
    launch.ends(None)
    project.write("trial.py", "raise SystemExit('the snapshot has the code')")
    project.run("resume", "--detach")
    (project.path / "hold-1").unlink()
    project.run("wait")
    assert [job["overrides"] for job in project.jobs()] == [[f"+x={params['x']}"] for params in whole]
    assert [trial.params for trial in study_in(project.status()["dir"]).trials] == whole
    assert len({params["x"] for params in whole}) == 6
    assert project.jobs()[1]["attempts"] == 2


def test_a_detached_search_is_followed_given_more_and_cancelled_from_other_shells(project):
    project.write("hold-0", "")
    folder = project.run(*search(project, 1, SPACE, "--detach", "--pruner=none"), env=stand_in_gpus(2)).out
    assert Path(folder.removesuffix("\n")).is_dir()
    following = project.start("logs", "-f")
    assert "now has 2 trials" in project.run("-l", "--into", "trial", "--search", 1).err
    following.shows("job 1 completed")
    project.run("-l", "--into", "trial", "+x=0.3")
    project.run("cancel")
    following.ends(1)
    assert states(project) == ["cancelled", "completed", "completed"]
    assert "of job 2" in project.run("status").out
    assert "has --maximize score" in project.refused("-l", "--into", "trial", "--search", 1, "--minimize", "score")


def test_hydras_grammar_gives_the_space():
    given = ["a=tag(log,interval(1,9))", "+b=int(interval(1,9))", "c=range(8,0,-3)", "d=[1,2],'x y'", "e=1", "~f"]
    space = Space(OverridesParser.create().parse_overrides(given))
    assert space.distributions["a"] == optuna.distributions.FloatDistribution(1, 9, log=True)
    assert space.corners() == [
        ["a=1.0", "+b=1", "c=2", "d=[1,2]", "e=1", "~f=null"],
        ["a=9.0", "+b=9", "c=8", "d='x y'", "e=1", "~f=null"],
    ]


@pytest.mark.parametrize(
    ("sweep", "ends"),
    [("1e-14,9e-14,1e-14", (1e-14, 8e-14)), ("0.1,0.4,0.1", (0.1, 0.3)), ("1,0,-0.25", (0.25, 1)), ("0,9,4", (0, 8))],
)
def test_a_range_is_searched_from_its_first_value_to_its_last(sweep, ends):
    found = Space(OverridesParser.create().parse_overrides([f"x=range({sweep})"])).distributions["x"]
    assert (found.low, found.high) == ends


def test_a_glob_is_searched_among_its_groups_options(project):
    shown = project.run("-l", "--search=3", "--maximize=a", "--dry-run", "model=glob(*,exclude=[custom,resnet])").out
    assert "model=cnn" in shown
    assert "model=mlp" in shown
    assert "resnet" not in shown


def test_no_trials_are_added_to_a_search_that_is_being_cancelled(project):
    body = "orchestrate.should_stop()\nprint('up')\nwhile not os.path.exists('go'):\n    time.sleep(0.1)"
    app = project.app(body, "import orchestrate")
    leader = project.start("-l", "--search=1", "--maximize=result", "--app", app, SPACE)
    leader.shows("] up")
    cancel = project.start("cancel")
    cancel.shows("starts no more trials")
    assert "is being cancelled" in project.refused("-l", "--into", "app", "--search=3")
    project.write("go", "")
    cancel.ends()
    leader.ends(1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--maximize=a", "seed=1"], "nothing to vary"),
        (["seed=1,2"], "needs an objective"),
        (["--maximize=a", "model=mlp,cnn,resent"], "resnet"),
        (["--maximize=a", "optimizer.lr=tag(log,interval(0,1))"], "cannot be searched"),
    ],
)
def test_a_bad_search_is_refused_and_leaves_nothing(project, arguments, message):
    assert message in project.refused("-l", "--search=3", "--detach", COLD, *arguments)
    assert not list(project.path.glob("outputs/*/*"))


@pytest.mark.parametrize(
    ("sweep", "message"),
    [
        ("tag(lgo,interval(1,9))", "Did you mean 'log'"),
        ("tag(log,choice(1,9))", "has no scale"),
        ("interval(0,inf)", "finite bounds"),
        ("interval(nan,1)", "finite bounds"),
        ("interval(-1e308,1e308)", "finite bounds"),
        ("range(0,inf)", "has no end"),
        ("range(0,1,1e-300)", "too many values"),
    ],
)
def test_a_space_that_would_be_misread_is_refused(sweep, message):
    with pytest.raises(Refused, match=message):
        Space(OverridesParser.create().parse_overrides([f"x={sweep}"]))


STOPS_ITS_LAUNCHER = """
    import contextlib, omegaconf, signal
    def stop(number):
        if number == 1 and os.path.exists("ran") and "RANK" not in os.environ:
            os.kill(os.getpid(), signal.SIGTERM)
            with contextlib.suppress(ChildProcessError):  # The launcher reaps a queue that ends at once.
                os.waitid(os.P_PID, int(open("ran").read()), os.WEXITED | os.WNOWAIT)
        return number
    omegaconf.OmegaConf.register_new_resolver("stop", stop)
"""


def test_a_stop_that_comes_while_a_trial_is_planned_holds_for_that_trial_too(project):
    body = """
        import psutil
        assert not os.path.exists("ran")
        open("ran", "w").write(str(psutil.Process().parents()[2].pid))  # That is the queue.
        return 1
    """
    launch = ["-l", "--search=3", "--maximize=result", "--app", project.app(body, STOPS_ITS_LAUNCHER), SPACE, ONE_SLOT]
    project.run(*launch, "hydra.sweep.subdir='${stop:${hydra.job.num}}'", code=130)
    assert states(project) == ["completed", "cancelled"]


def test_a_stop_reaches_the_queue_that_has_replaced_a_killed_one(project):
    app = project.app("print('up', os.getppid())\ntime.sleep(600)")
    search = project.start("-l", "--search=3", "--maximize=result", "--app", app, SPACE, ONE_SLOT)
    search.shows("up")
    psutil.Process(int(search.out.split()[-1])).parents()[1].kill()
    search.shows("up", 2)
    search.terminate()
    search.ends(130, timeout=30)
    assert len(states(project)) == 2
    assert "running" not in states(project)
