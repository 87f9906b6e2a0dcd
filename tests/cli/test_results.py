"""`status`, `metrics`, `plot`, `logs` and `clean` on a study's runs."""

import csv
import io
import json
import math
import random
import re
import shutil
from datetime import datetime

import pytest
import torch
from harness import COLD, wait_for
from made_runs import subcommand

import orchestrate
from orchestrate.console.plots import curves, figure
from orchestrate.util import environment

LOGS = """
    import orchestrate
    for step in range(1, 4):
        more = {f"a_rather_long_name_{n}": n for n in range(8)}
        orchestrate.log(step=step, accuracy=[0.1, 0.9, 0.5][step - 1] + cfg.seed / 100, **more, said="=1+1")
        assert step < 2 or cfg.seed or os.path.exists("again")
"""


@pytest.fixture(scope="module")
def runs(shared_project):
    project = shared_project
    launch = ["-l", "--app", project.app(LOGS), *(f"+shared.key_{n}={'x' * 40}" for n in range(30))]
    project.run(*launch, "--name=lr", "+lr=3", "+seed=5")
    project.run(*launch, "--name=lr", "+lr=1,2", "+seed=0,2", code=1)
    project.write("again", "")
    project.run("resume")
    project.run(*launch, "--name=other", "+seed=4", "+lr=1")
    return project


def rows(done):
    return list(csv.DictReader(io.StringIO(done.out)))


@pytest.mark.parametrize("words", [["lr"], ["other"], ["lr", "other", "--at=max"], ["lr", "--group"]])
@pytest.mark.parametrize("width", [80, 140])
def test_the_table_fits_and_names_every_metric(runs, monkeypatch, words, width):
    monkeypatch.chdir(runs.path)
    monkeypatch.setenv("XDG_STATE_HOME", runs.env["XDG_STATE_HOME"])
    monkeypatch.setenv("COLUMNS", str(width))
    said = subcommand("status", *words)
    assert max(map(len, said.splitlines())) <= width
    assert all(f"a_rather_long_name_{n}" in said for n in range(8))
    assert ("key_1" in said) <= (words == ["other"])


def test_several_runs_at_their_best(runs):
    done = runs.run("status", "lr", "other", "--csv", "--at=max", "--metrics=accuracy,said")
    found = [(row["lr"], row["seed"], row["accuracy"], row["accuracy.step"], row["said"]) for row in rows(done)]
    assert found[1:] == [(lr, s, str(0.9 + int(s) / 100), "2", "'=1+1") for lr, s in ("12", "20", "22", "14")]
    assert "1 older run(s) have that name" in done.err
    assert len({row["run"] for row in rows(done)}) == 2
    assert "0.94 @ 2" in runs.run("status", "--at=max").out
    assert "Did you mean 'accuracy'" in runs.run("status", "--metrics=acuracy").err


def test_a_run_after_group_is_not_taken_for_a_key(runs):
    over_seeds, over_rates = (runs.status(*words)["groups"] for words in (["--group", "lr"], ["lr", "--group", "lr"]))
    assert [group["jobs"] for group in over_seeds] == [[0, 1], [2, 3]]
    assert [group["jobs"] for group in over_rates] == [[0, 2], [1, 3]]


def test_the_history_has_each_step_once_with_its_time_and_attempt(runs):
    found = json.loads(runs.run("metrics", "lr", "--json").out)
    assert [(row["step"], row["attempt"]) for row in found[:6]] == [(1, 1), (2, 1), (3, 1), (1, 0), (2, 0), (3, 0)]
    assert found[0]["time"] > found[5]["time"]
    assert len(rows(runs.run("metrics", "lr", "other"))) == 15


def test_plot_draws_means_with_bands(runs):
    runs.run("plot", "lr", "other", "--group", "-o", "p.svg")
    assert (runs.path / "p.svg").read_text().count("PolyCollection") == 2
    means, band = curves.mean_and_band([[(1, 1), (2, 5)], [(1, 3)], [(1, 2)]])
    assert (means.tolist(), band.tolist()) == ([[1, 2]], [[1, 1, 3]])


def test_a_long_curve_keeps_its_spikes_and_the_later_of_two_values(tmp_path):
    values = {step: math.nan if step % 7 == 0 else 1 for step in range(20_000)} | {5001: 9, 12_003: -9}
    rows = [{"step": step, "metrics": {"loss": value}} for step, value in [(5001, 99), *values.items()]]
    (tmp_path / "0.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    drawn = figure.thinned(curves.curve(tmp_path, "loss")).tolist()
    assert len(drawn) <= 2000
    assert [point for point in drawn if point[1] != 1] == [[5001, 9], [12_003, -9]]


@pytest.mark.slow
def test_logs_are_in_the_order_of_time(project):
    rng = random.Random(0)
    turns = [(rng.randrange(3), rng.choice(["stdout", "stderr"])) for _ in range(20)]
    script = f"""
        import os, sys, time
        for number, (rank, stream) in enumerate({turns}):
            if rank == int(os.environ["RANK"]):
                while number and not os.path.exists(f"turn-{{number - 1}}"):
                    time.sleep(0.01)
                print("line", number, file=getattr(sys, stream))
                time.sleep(0.15)
                open(f"turn-{{number}}", "w").close()
    """
    began = datetime.now()
    project.run("-l", "-n3", "--script", project.write("turns.py", script))

    def lines(*more):
        done = project.run("logs", *more, stderr=-2)
        return re.findall(r"(?m)^\[(.*)rank \d\] line (\d+)$", done.out)

    assert [int(number) for _, number in lines()] == list(range(20))
    last = lines("--tail=3", "--timestamps")
    times = [datetime.fromisoformat(time.strip()) for time, _ in last]
    assert [number for _, number in last] == ["17", "18", "19"]
    assert began < times[0] < times[1] < times[2]


def test_clean_removes_only_our_intermediate_checkpoints_of_completed_jobs(project, monkeypatch):
    project.run("-l", "--app", project.app("time.sleep(cfg.sleep)"), "+sleep=0,600", "--detach", COLD)
    run = orchestrate.Run(project.status()["dir"])
    wait_for(lambda: [job.state for job in run.jobs] == ["completed", "running"])
    for job in run.jobs:
        with monkeypatch.context() as as_that_job:
            as_that_job.setenv(environment.JOB_DIR, str(job.dir))
            checkpoints = orchestrate.Checkpoints(keep=9, model=torch.nn.Linear(2, 2))
            for step in range(1, 6):
                checkpoints.save(step, score=-abs(step - 2))
    done = run.dir / "0/checkpoints"
    torch.save({"step": 0}, done / "step-000000000.pt")
    shutil.copy(done / "step-000000001.pt", done / "keep.pt")
    (run.dir / "paper.pt").symlink_to(done / "step-000000003.pt")
    before = set(run.dir.glob("*/checkpoints/*"))
    assert "nothing was removed" in project.run("clean").out
    assert set(run.dir.glob("*/checkpoints/*")) == before
    project.run("clean", "--yes")
    project.run("cancel")
    assert before - set(run.dir.glob("*/checkpoints/*")) == {done / f"step-00000000{step}.pt" for step in (1, 2, 4)}


def test_a_mean_never_leaves_out_a_seed_that_diverged(project):
    body = "import orchestrate; orchestrate.log(step=1, loss=cfg.lr if cfg.lr < 2 or cfg.seed else float('nan'), acc=1)"
    project.run("-l", "--app", project.app(body), "+lr=1,2", "+seed=0,1,2")
    sound, diverged = project.status("--group")["groups"]
    assert (sound["metrics"], diverged["metrics"]) == ({"loss": 1, "acc": 1}, {"loss": None, "acc": 1})
    assert diverged["deviations"] == {"acc": 0}
    assert project.run("status", "--group", "--sort=loss").out.count("not in all") == 1
    assert project.run("status").out.count("not finite") == 1
