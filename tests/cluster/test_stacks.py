"""Today's training stacks lose no step to Slurm."""

import re

import pytest
from harness import ROOT, slurm, steps_of
from trackers import QUIET, wandb_runs

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(900)]


def preempt():
    slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")


@pytest.mark.parametrize("cause", ["preemption", "time limit"])
@pytest.mark.long
def test_lightning_trainer_and_fsdp_take_each_step_once(project, cause):
    keys = ["+kind=lightning,trainer,fsdp", "hydra.launcher.max_num_timeout=1"]
    if cause == "time limit":
        keys.append("hydra.launcher.timeout_min=3")
    script = project.copy("stacks.py")
    crawl = {"CRAWL_S": "2" if cause == "preemption" else "5"}
    launch = project.start("-g", "--nodes=2", "--script", script, *keys, "--", "${kind}", env=crawl)
    for job in range(3):
        launch.shows(f"[job {job} rank 0] crawling", timeout=200)
    if cause == "preemption":
        preempt()
    launch.ends(timeout=600)
    assert [steps_of(launch, job) for job in range(3)] == [[list(range(1, 41))] * 2] * 3
    assert [job["attempts"] for job in project.jobs()] == [2] * 3


@pytest.mark.long
@pytest.mark.parametrize(("kind", "tracker"), [("forgetful_trainer", "null"), ("lightning", "wandb")])
def test_a_program_that_reports_to_wandb_is_preempted_twice_and_loses_no_step(project, kind, tracker):
    script = ["--script", project.copy("stacks.py"), f"hydra.launcher.tracker={tracker}", "--", kind, "wandb"]
    launch = project.start("-g", "--nodes=2", *script, env=QUIET | {"CRAWL_S": "2", "CRAWLS": "2"})
    for attempt in (1, 2):
        launch.shows("[rank 0] crawling", launch.out.count("[rank 0] crawling") + 1, timeout=300)
        preempt()
        launch.shows("and stopping", 2 * attempt, timeout=100)
    launch.ends(timeout=400)
    for rank in range(2):
        assert re.findall(rf"\[rank {rank}\] step (\d+)", launch.out) == [str(step) for step in range(1, 41)]
    assert [(job["state"], job["attempts"]) for job in project.jobs()] == [("completed", 3)]
    assert launch.err.count("W&B's service has ended") >= 2
    assert len({run["id"] for run in wandb_runs(project) if "id" in run}) == (1 if tracker == "wandb" else 3)


@pytest.mark.long
def test_distilgpt2_preempted_ends_with_the_loss_of_an_unbroken_run(project):
    script = ["--script", ROOT / "examples/distilgpt2.py", "--", "${job_dir}"]
    project.run("-l", "-n2", "--name=unbroken", *script, env={"OMP_NUM_THREADS": "1"})  # This also downloads it.
    launch = project.start("-g", "--nodes=2", *script, env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    launch.shows("'loss'", 3, timeout=200)
    preempt()
    (step,) = set(re.findall(r"saved at step (\d+)", launch.ends(timeout=400).err))
    preempted = project.jobs()[0]
    unbroken = project.jobs("unbroken")[0]
    assert int(step) < 20
    assert preempted["metrics"]["eval_loss"] == unbroken["metrics"]["eval_loss"]


@pytest.mark.long
def test_each_node_can_load_shards_that_were_saved_a_moment_ago(project):
    body = """
        dist.init_process_group("gloo")
        model = fully_shard(torch.nn.Linear(4, 4))
        checkpoints = orchestrate.Checkpoints("saves", model=model)
        for step in range(1, 9):
            torch.nn.init.constant_(model.weight, step)
            checkpoints.save(step, score=step)
            torch.nn.init.zeros_(model.weight)
            assert checkpoints.load("saves/best.pt" if step % 2 else None) == step
            assert model.weight.to_local().eq(step).all()
    """
    top = "import orchestrate, torch, torch.distributed as dist\nfrom torch.distributed.fsdp import fully_shard"
    project.run("-g", "--nodes=2", "--app", project.app(body, top))
