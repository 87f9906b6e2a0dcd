"""Each submission has one owner, and an owner that has been superseded changes nothing."""

import signal
import sys
import tempfile
from pathlib import Path

import packed_hosts
import pytest
import two_hosts
from harness import ROOT, on_another_host, wait_for

WAITS = "print('up', cfg.n)\nwhile not os.path.exists(f'go-{cfg.n}'):\n    time.sleep(0.05)"
ONE_AT_A_TIME = "hydra.launcher.array_parallelism=1"
# A seed takes up to 0.3 CPU-seconds, so these fit the usual time limit.
MANY = [pytest.param(range(n, n + 250), marks=pytest.mark.long) for n in range(0, 10_000, 250)]


@pytest.mark.parametrize(("hosts", "steps"), [(two_hosts, 12), (packed_hosts, 40)], ids=["unpacked", "packed"])
@pytest.mark.parametrize(
    "seeds",
    [range(6), pytest.param(range(6, 20), marks=pytest.mark.slow), *MANY],
    ids=lambda seeds: f"{len(seeds)} from {seeds[0]}",
)
def test_in_any_order_no_job_runs_twice_at_once_and_none_is_lost(seeds, hosts, steps, monkeypatch):
    hosts.install(monkeypatch)
    for seed in seeds:
        with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
            world = hosts.World(folder, seed)
            try:
                world.act(world.spawn(), world.launch)
                for _ in range(steps):
                    world.take_a_step()
                world.settle()
            except Exception as error:
                raise AssertionError(f"with seed {seed}") from error


def states(project):
    return [job["state"] for job in project.jobs("run")]


def test_an_old_queue_leaves_a_job_alone_that_was_cancelled_and_added_again(project):
    project.run("-l", "--app", project.app(WAITS), "+n=0,1", ONE_AT_A_TIME, "hydra.sweep.dir=run", "--detach")
    project.run("cancel", "--job=1")
    old = project.processes()
    again = project.start("-l", "--into", "run", "+n=1")
    again.shows("up 1")
    project.write("go-0", "")
    wait_for(lambda: not set(old) & set(project.processes()), "the old queue to end")
    assert states(project) == ["completed", "running"]
    project.write("go-1", "")
    again.ends()


@pytest.mark.slow
def test_another_host_takes_over_the_jobs_that_wait_and_leaves_the_running_one(project):
    first = project.start("-l", "--app", project.app(WAITS), "+n=0,1,2", ONE_AT_A_TIME, "hydra.sweep.dir=run")
    first.shows("up 0")
    project.write("go-1", "")
    project.write("go-2", "")
    said = on_another_host(project, "-l", "--into", "run", "+n=0,1,2").ends().err
    assert "jobs 1-2 taken over" in said
    assert "job 0 skipped, as live" in said
    project.write("go-0", "")
    assert "job 1: it was moved" in first.ends().err
    assert [(job["state"], job["attempts"]) for job in project.jobs("run")] == [("completed", 1)] * 3


@pytest.mark.slow
def test_a_search_has_one_leader_on_all_hosts_and_runs_every_trial_that_was_added(project):
    app = project.app("while not os.path.exists('go'):\n    time.sleep(0.05)\nreturn cfg.x")
    search = ["-l", "--into", "run", "--search", 2]
    project.write("go", "")
    project.run("-l", "--app", app, "+x=interval(0,1)", "--search=1", "--maximize=result", "hydra.sweep.dir=run")
    (project.path / "go").unlink()
    both = [project.start(*search), project.start(*search)]
    wait_for(lambda: any(each.poll() == 0 for each in both), "one to join the other")
    assert "now has 7 trials" in on_another_host(project, *search).ends().err
    assert "a search is adding jobs" in on_another_host(project, "resume", "run").ends(2).err
    project.write("go", "")
    assert "now has 5 trials" in "".join(each.ends().err for each in both)
    assert states(project) == ["completed"] * 7


@pytest.mark.slow
@pytest.mark.long
def test_reading_changes_no_byte_even_of_a_run_that_has_died(project):
    app = project.app(f"import orchestrate; orchestrate.log(step=1, loss=1)\n{WAITS}")
    launch = project.start("-l", "--app", app, "+n=0,1", ONE_AT_A_TIME, "hydra.sweep.dir=run")
    launch.shows("up 0")
    everyone = project.processes()
    for signum in (signal.SIGSTOP, signal.SIGKILL):
        for process in everyone:
            process.send_signal(signum)
    launch.ends(None)
    project.is_left_clean()

    def snapshot():
        paths = (project.path / "run").rglob("*")
        return {path: (path.lstat().st_mtime_ns, path.is_file() and path.read_bytes()) for path in paths}

    before = snapshot()
    readers = [["status"], ["logs"], ["list"], ["metrics"], ["plot", "-o", "loss.png"]]
    for verb in readers:
        project.run(*verb)
    project.run("logs", "-f", code=1)
    project.run("wait", code=1)
    project.run("-l", "--into=run", "+n=0", "--dry-run")
    assert states(project) == ["failed", "cancelled"]
    assert snapshot() == before

    if project.spawn("unshare", "--mount", "true").ends(None).returncode == 0:
        read_only = ["unshare", "--mount", "sh", "-c", 'mount --bind -o ro run run && exec "$@"', "sh"]
        project.write("go-0", "")
        for verb in [*readers[:-1], ["plot"], ["-l", "--from", "run/0", "--continue"]]:
            project.spawn(*read_only, sys.executable, ROOT / "launch.py", *verb).ends()
        assert (project.path / "run-loss.png").read_bytes() == (project.path / "loss.png").read_bytes()
    project.run("cancel", "run")
    assert len(list(Path(project.path).glob("run/.orchestrate/attempts/*/obituary.json"))) == 2
