import os
import re
import sys
from pathlib import Path

import pytest
from harness import ROOT

pytestmark = pytest.mark.slow
OPTUNA = ["hydra/sweeper=optuna", "hydra.sweeper.n_trials=6", "hydra.sweeper.n_jobs=2", "+x=interval(0,1)"]
TRIAL = """
    assert hydra.core.hydra_config.HydraConfig.get().job.num != 3, "a bad trial"
    print("template", psutil.Process().parents()[2].pid)
    return (cfg.x - 0.5) ** 2
"""


@pytest.fixture
def sweeper(project):
    """Hydra's Optuna sweeper needs an older Optuna than a search does, so `make` installs the two apart."""
    folder = Path(sys.prefix, "sweeper")
    if folder.is_dir():
        project.env["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), project.env.get("PYTHONPATH")]))


def lightning_lines(done):
    return [
        (int(r), int(w), int(n), float(rare))
        for r, w, n, rare in re.findall(r"rank (\d) of (\d): (\d+) items, (\S+) rare", done.out)
    ]


def test_plain_ddp(project):
    done = project.run("-l", "-n2", "--script", ROOT / "examples/ddp.py", "+lr=0.1,0.01", "--", "--lr", "${lr}")
    assert sorted(re.findall(r"rank (\d) of 2: lr ([\d.]+)", done.out)) == [
        (r, lr) for r in "01" for lr in ("0.01", "0.1")
    ]


@pytest.mark.long
def test_accelerate(project):
    done = project.run("-l", "-n2", "--script", ROOT / "examples/accelerate_script.py")
    assert sorted(done.out.splitlines()) == [f"[rank {rank}] rank {rank} of 2: 8 batches" for rank in range(2)]
    assert "start by fork" not in done.err


@pytest.mark.parametrize(
    ("where", "world", "jobs"),
    [(["-l", "-n2", "lr=0.1,0.01"], 2, 2), pytest.param(["-g", "--nodes=2", "-n1"], 2, 1, marks=pytest.mark.cluster)],
)
@pytest.mark.long
def test_lightning_keeps_the_samplers_weights_and_shards_it_once(project, where, world, jobs):
    done = project.run(*where, "--app", ROOT / "examples/lightning_app.py")
    lines = lightning_lines(done)
    assert sorted(line[:3] for line in lines) == sorted([(rank, world, 1000 // world) for rank in range(world)] * jobs)
    assert all(0.38 < line[3] < 0.62 for line in lines)
    assert "start by fork" not in done.err


@pytest.mark.parametrize("where", ["-l", pytest.param("-g", marks=pytest.mark.cluster)])
@pytest.mark.long
def test_optuna_drives_several_batches_in_one_run_and_bears_a_failed_trial(project, sweeper, where):
    app = project.app(TRIAL, "import psutil")
    done = project.run(where, "--app", app, *OPTUNA, "hydra.sweeper.max_failure_rate=0.5")
    assert [job["state"] for job in project.jobs()] == ["completed"] * 3 + ["failed"] + ["completed"] * 2
    assert (project.path / project.status()["dir"] / "optimization_results.yaml").exists()
    assert where == "-g" or len(set(re.findall(r"template (\d+)", done.out))) == 1


@pytest.mark.long
def test_optuna_ends_at_a_failed_trial_by_default_as_under_the_stock_launcher(project, sweeper):
    said = project.python(
        project.app(TRIAL, "import psutil"), "-m", "hydra/launcher=orchestrate_local", *OPTUNA, code=1
    ).err
    assert len(project.jobs()) == 4
    assert "a bad trial" in said
    assert said.count("Traceback") == 1


@pytest.mark.long
def test_lightnings_ddp_spawn_is_explained_instead_of_hanging(project):
    script = """
        import lightning
        lightning.Trainer(strategy="ddp_spawn", devices=2, accelerator="cpu").fit(lightning.LightningModule())
    """
    project.run("-l", "-n2", "--script", project.write("spawns.py", script), code=1)
    assert "Use strategy='ddp'" in project.jobs()[0]["failure"]["message"]
