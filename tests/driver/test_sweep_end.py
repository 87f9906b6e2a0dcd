"""Hydra's callbacks see a sweep as they do under plain `python -m`, however it is launched."""

import json
import signal

import pytest
from harness import stand_in_gpus, wait_for

PROGRAM = """
    import collections, json, os, time
    import hydra
    from hydra.core.config_store import ConfigStore
    from hydra.experimental.callback import Callback

    VERSION = "as launched"

    class Summary(Callback):
        def __init__(self):
            self.results, self.best, self.counts = [], None, collections.Counter()
            self.x = 3  # The first job's own value.

        def on_multirun_start(self, config, **_):
            self.title = "from the start"

        def on_job_start(self, config, **_):
            self.x = config.x
            self.counts["started"] += 1

        def on_job_end(self, config, job_return, **_):
            if job_return.status.name == "COMPLETED":
                self.results.append([self.x, job_return.return_value])
                self.best = max(self.best or 0, job_return.return_value)
            self.counts[job_return.status.name] += 1

        def on_multirun_end(self, config, **_):
            if os.path.exists("broken"):
                raise ValueError("no plot")
            has_folder = os.path.isdir(config.hydra.sweep.dir)
            found = [VERSION, self.title, sorted(self.results), self.best, self.counts, has_folder]
            with open("summaries", "a") as file:
                print(json.dumps(found), file=file)

    callbacks = {"summary": {"_target_": "__main__.Summary"}}
    ConfigStore.instance().store(name="config", node={"x": 0, "hydra": {"callbacks": callbacks}})

    @hydra.main(version_base=None, config_name="config")
    def main(cfg):
        print("up")
        while os.path.exists("hold"):
            time.sleep(0.05)
        assert not os.path.exists(f"fail-{cfg.x}")
        return cfg.x * 10

    main()
"""
EXPECTED = ["as launched", "from the start", [[1, 10], [2, 20], [3, 30]], 30, {"started": 3, "COMPLETED": 3}, True]
SWEEP = ["-l", "-n1", "--app", "app.py", "x=3,1,2"]


@pytest.fixture(autouse=True)
def program(project):
    project.write("app.py", PROGRAM)


def summaries(project):
    path = project.path / "summaries"
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


@pytest.mark.long
def test_the_end_of_a_sweep_sees_what_its_jobs_have_kept_although_they_overlap(project):
    project.python("app.py", "-m", "x=3,1,2")
    project.write("hold", "")
    launch = project.start(*SWEEP, env=stand_in_gpus(3))
    launch.shows("up", 3)
    (project.path / "hold").unlink()
    launch.ends()
    project.is_left_clean()
    assert summaries(project) == [EXPECTED, EXPECTED]
    assert [job["warnings"] for job in project.jobs() if "callback" in str(job["warnings"])] == []


@pytest.mark.long
def test_a_detached_sweep_ends_after_its_jobs_with_the_code_that_was_launched(project):
    project.write("hold", "")
    project.run(*SWEEP, "--detach")
    project.write("app.py", PROGRAM.replace("as launched", "edited"))
    assert summaries(project) == []
    (project.path / "hold").unlink()
    project.run("wait")
    assert summaries(project) == [EXPECTED]
    project.is_left_clean()


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--current-code"], pytest.param([], marks=pytest.mark.long)])
def test_a_sweep_with_a_failed_job_ends_once_that_is_resumed(project, flags):
    project.write("fail-2", "")
    project.run(*SWEEP, code=1)
    project.is_left_clean()
    assert summaries(project) == []
    (project.path / "fail-2").unlink()
    project.run("resume", *flags)
    (found,) = summaries(project)
    assert found[2:5] == [*EXPECTED[2:4], {"started": 4, "COMPLETED": 3, "FAILED": 1}]


@pytest.mark.slow
def test_an_error_in_the_last_callback_of_a_detached_sweep_shows_in_its_status(project):
    project.write("broken", "")
    project.run(*SWEEP[:-1], "x=1,2", "--detach")
    assert "on_multirun_end raised ValueError: no plot" in project.run("wait").err
    assert "no plot" in project.run("status").err


@pytest.mark.slow
def test_a_count_that_overlapping_jobs_change_at_both_ends_gets_a_warning(project):
    counting = PROGRAM.replace("self.x = config.x", "self.x = config.x; self.best = (self.best or 0) + 1")
    project.write("app.py", counting)
    project.write("hold", "")
    launch = project.start(*SWEEP[:-1], "x=1,2", env=stand_in_gpus(2))
    launch.shows("up", 2)
    (project.path / "hold").unlink()
    assert "Summary.best is set at a job's start and changed at its end" in launch.ends().err


@pytest.mark.slow
def test_a_sweep_whose_command_was_killed_ends_once_it_is_resumed(project):
    project.write("hold", "")
    launch = project.start(*SWEEP[:-1], "x=1")
    launch.shows("up")
    launch.kill()
    project.is_left_clean(30)
    (project.path / "hold").unlink()
    project.run("resume")
    assert [found[2] for found in summaries(project)] == [[[1, 10]]]


@pytest.mark.slow
def test_a_sweep_that_is_launched_again_in_its_folder_ends_once(project):
    again = [*SWEEP, "hydra.sweep.dir=run"]
    project.write("fail-2", "")
    project.run(*again, code=1)
    (project.path / "fail-2").unlink()
    project.run(*again)
    project.is_left_clean(30)
    assert summaries(project) == [EXPECTED]


@pytest.mark.slow
@pytest.mark.long
def test_a_detached_search_ends_once_and_wait_outlasts_its_callback(project):
    project.write("app.py", PROGRAM.replace('if os.path.exists("broken")', "if time.sleep(1.5)"))
    search = ["x=range(1,99)", "--search=12", "--maximize=result", "hydra.launcher.array_parallelism=1"]
    project.run(*SWEEP[:-1], *search, "--detach", "hydra.launcher.notify='cat >> told'")
    project.run("wait")
    assert [len(found[2]) for found in summaries(project)] == [12]
    project.is_left_clean(30)
    assert [json.loads(line)["states"] for line in (project.path / "told").open()] == [{"completed": 12}]


@pytest.mark.cluster
def test_a_sweep_on_slurm_whose_command_was_interrupted_still_ends(project):
    project.write("hold", "")
    launch = project.start("-g", *SWEEP[1:])
    launch.shows("up")
    launch.send_signal(signal.SIGINT)
    launch.ends(130)
    (project.path / "hold").unlink()
    assert wait_for(lambda: summaries(project)) == [EXPECTED]
