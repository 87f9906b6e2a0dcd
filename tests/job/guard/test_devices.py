"""Which GPUs a job gets, what it is said to have used, and what that costs. tests/stand_ins/pynvml.py is the driver."""

import csv
import io
import json
import sys
import time

import pretend
import pytest
from harness import ROOT, stand_in_gpus

from orchestrate.console import usage
from orchestrate.job.guard import meter
from orchestrate.runs import verdicts
from orchestrate.runs.records import Exit, Outcome, Placement, Resources
from orchestrate.runs.verdicts import RankEnd

HOLDS = """
    import os, sys, time
    print("holding", os.environ["CUDA_VISIBLE_DEVICES"], getattr(sys.modules.get("pynvml"), "starts", 0))
    while not os.path.exists("go"):
        time.sleep(0.05)
"""


def nvml(project, *devices):
    project.write("gpus.new", json.dumps([{"uuid": f"GPU-{n}"} | each for n, each in enumerate(devices)]))
    (project.path / "gpus.new").replace(project.path / "gpus.json")
    stand_ins = str(ROOT / "tests/stand_ins")
    return {"CUDA_VISIBLE_DEVICES": None, "PYTHONPATH": stand_ins, "GPUS": str(project.path / "gpus.json")}


@pytest.mark.slow
def test_nvml_starts_once_in_the_command_and_once_in_the_queue_and_no_rank_inherits_it(project):
    launch = project.start("-l", "--script", project.write("s.py", HOLDS), env=nvml(project, {"pids": [1]}))
    launch.shows("waits for 1 GPU")
    time.sleep(1.2)  # The queue looks twice more.
    assert len((project.path / "gpus.json.starts").read_text().split()) == 2
    project.write("go", "")
    nvml(project, {})
    assert "holding 0 0" in launch.ends().out


@pytest.mark.slow
def test_jobs_whose_env_set_names_the_same_gpu_take_turns_on_it(project):
    keys = ["+gpu=3,1,3", "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=${gpu}"]
    launch = project.start("-l", "--script", project.write("s.py", HOLDS), *keys, env=stand_in_gpus(4))
    launch.shows("holding", 2)
    assert [job["state"] for job in project.jobs()] == ["running", "running", "pending"]
    project.write("go", "")
    assert "take turns" in launch.ends().err
    assert [[gpu["id"] for gpu in job["usage"]["gpus"]] for job in project.jobs()] == [["3"], ["1"], ["3"]]


@pytest.mark.slow
def test_gpus_that_the_scheduler_does_not_name_are_used_only_if_they_are_all_that_the_node_shows(project):
    """The wrapper takes the list away from the guard, as Flags=no_gpu_env does."""
    project.write("go", "")
    launch = ["-l", "--script", project.write("s.py", HOLDS), "hydra.launcher.wrapper='env -u CUDA_VISIBLE_DEVICES'"]
    launch.append(f"hydra.launcher.python={sys.executable}")
    assert "holding 0 0" in project.run(*launch, env=nvml(project, {})).out
    done = project.run(*launch, env=nvml(project, {}, {}), code=1)
    assert "the scheduler has not said which" in done.err
    assert "holding" not in done.out


@pytest.mark.slow
def test_status_shows_what_a_job_used_beside_what_it_asked_for(project):
    script = """
        import os, time
        shared = b"x" * (150 << 20)
        if os.fork() and os.fork():
            os.wait(), os.wait()
        else:
            own = b"y" * (100 << 20)
            while time.process_time() < 0.3:
                pass
            time.sleep(4)
    """
    env = nvml(project, {"percent": 80, "used": 3 << 30, "pids": [1]}, {}) | stand_in_gpus(2)
    keys = ["hydra.launcher.gpus_per_node=2", "hydra.launcher.mem_gb=2", "hydra.launcher.cpus_per_task=1"]
    project.run("-l", "--script", project.write("s.py", script), *keys, env=env)
    (job,) = project.jobs()
    assert 350 << 20 < job["usage"]["peak_bytes"] < 480 << 20  # The shared pages count once.
    assert 0.5 < job["usage"]["cores"] * job["seconds"] < job["seconds"]
    _, _, first, second, note = project.run("status", "--usage").out.splitlines()
    assert all(words in first for words in (" of 1 ", "GiB of 2 GiB", "80%", "3.00 GiB of 80 GiB"))
    assert " 0%" in second
    assert "GPU 1 of" in note
    assert "sat idle" in note
    (row,) = csv.DictReader(io.StringIO(project.run("status", "--usage", "--csv").out))
    assert (row["usage.gpus.0.percent"], row["usage.asked.mem_gb"]) == ("80.0", "2")


def end(rank, host="a", code=0, error=None, seconds=100, gpus=(), **facts):
    used = Resources(seconds, 50, 1 << 30, [{"host": host, "id": id, "is_idle": idle} for id, idle in gpus])
    return RankEnd(rank, Placement(host, [], 1), Outcome(1, error), Exit(1, code, used=used, **facts), joining=True)


def test_memory_is_that_of_the_fullest_node_and_is_unknown_if_a_rank_left_no_record():
    found = usage.of(pretend.job(0), verdicts.judge([end(0), end(1), end(2, "b")], None))
    assert (found["peak_bytes"], found["cores"]) == (2 << 30, 1.5)
    assert usage.of(pretend.job(0), verdicts.judge([end(0), RankEnd(1, lost=1)], None))["peak_bytes"] is None


@pytest.mark.parametrize(
    ("how", "note"),
    [
        ({"code": -9, "memory_ran_out": True}, "it was killed for memory"),
        ({"code": 137, "memory_ran_out": True}, "it was killed for memory"),
        ({"error": "DataLoader worker (pid 7) is killed by signal: Killed.", "memory_ran_out": True}, "killed for"),
        ({"code": -9}, "most likely for memory"),
        ({"code": 1, "error": "KeyError: 'lr'", "memory_ran_out": True}, None),
    ],
)
def test_a_kill_for_memory_names_the_key_by_which_the_job_asked(how, note):
    verdict = verdicts.judge([end(0, **how)], None)
    notes = usage.of(pretend.job(0, mem_per_cpu="2G"), verdict)["notes"]
    assert (note in notes[0] and notes[0].endswith("hydra.launcher.mem_per_cpu")) if note else not notes
    assert ("The kernel killed it" in verdict.detail) == bool(note and "likely" not in note)


def test_only_a_recent_kill_by_the_kernel_counts(monkeypatch):
    kills = [4]
    monkeypatch.setattr(meter.procfs, "kills_for_memory", lambda: kills[0])
    monkeypatch.setattr(meter.Meter, "_keep_sampling", lambda _: None)
    watching = meter.Meter(1, "a", [], [])
    assert not watching.memory_ran_out()
    kills[0] += 1
    assert watching.memory_ran_out()
    monkeypatch.setattr(meter, "_RECENT_S", 0)
    assert not watching.memory_ran_out()


@pytest.mark.parametrize(("facts", "is_said"), [({}, True), ({"seconds": 5}, False), ({"left_gpu_idle": True}, True)])
def test_one_idle_gpu_among_busy_ones_gets_a_warning_where_that_is_sure(facts, is_said):
    ends = [end(0, gpus=[("0", False)]), end(1, gpus=[("1", True)], **facts)]
    warnings = verdicts.warnings(verdicts.judge(ends, None), ends, disk_was_full=False)
    assert ["it held GPU 1 of a, which sat idle" in each for each in warnings] == [True] * is_said
