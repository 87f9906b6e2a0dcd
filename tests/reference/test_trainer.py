import signal
import sys
from pathlib import Path

import pytest
import torch
from harness import RANDOM_EVERYTHING, ROOT, final_weights, same_bits
from omegaconf import OmegaConf

from orchestrate.reference import data
from orchestrate.runs import upgrade

pytestmark = pytest.mark.slow


@pytest.mark.long
def test_the_default_task_trains_on_two_ranks(project):
    done = project.run("-l")
    (job,) = project.jobs()
    assert job["result"] == job["metrics"]["val_accuracy"] >= 0.96
    assert "[rank 0] epoch 1/" in done.out
    assert "[rank 1] epoch 1/" in done.out
    assert "[rank" not in done.err
    assert list(Path(job["dir"], "tensorboard").glob("events.*"))
    project.run("-l", "-n3", f"task.evaluate={job['dir']}/checkpoints/best.pt")
    assert project.jobs()[0]["result"] >= job["result"]


@pytest.mark.long
def test_one_global_batch_gives_the_same_weights_at_any_world_size(project):
    project.run("-l", "tasks_per_node=1,2,4", "task.accumulate=1,2", "task.epochs=2", "data.workers=0", "optimizer=sgd")
    first, *others = project.jobs()
    for job in others:
        torch.testing.assert_close(final_weights(job), final_weights(first), atol=1e-5, rtol=1e-4)
        assert job["result"] == first["result"]


def stop_in_mid_epoch(project, *args):
    launch = project.start("-l", *args)
    launch.shows("at the gate")
    launch.send_signal(signal.SIGINT)
    assert "saved at step" in launch.ends(130).out
    assert project.jobs()[0]["state"] == "stopped"
    project.write("go", "")


@pytest.mark.long  # CI checks the same of a job that Slurm preempts, and of one that the first release stopped.
@pytest.mark.parametrize("more", [["-n2"], ["-n3", "data.balanced=true", "task.accumulate=2"]])
def test_a_resumed_job_ends_bit_identical(project, more):
    project.copy("interruptible.py")
    stop_in_mid_epoch(project, *RANDOM_EVERYTHING, *more)
    assert "resuming from step" in project.run("resume").out
    resumed = project.jobs()[0]
    project.run("-l", *RANDOM_EVERYTHING, *more)
    assert same_bits(resumed, project.jobs()[0])


@pytest.mark.long
def test_at_another_world_size_no_item_is_lost_or_repeated(project):
    project.copy("interruptible.py")
    stop_in_mid_epoch(project, *RANDOM_EVERYTHING, "data.workers=0", "task.epochs=1", "data.train.gate=100", "-n2")
    project.run("resume", "-n1")
    before, after = ((project.path / f"loaded-{n}").read_text().split() for n in (2, 1))
    assert after
    assert sorted(map(int, before + after)) == list(range(1437))


@pytest.mark.long
def test_the_models_and_options_run_and_a_diverging_job_says_so(project):
    project.write(
        "mine.py",
        "import torch\ndef net():\n    return torch.nn.Sequential(torch.nn.Flatten(), torch.nn.Linear(64, 10))",
    )
    quick = ["-l", "-n1", "task.epochs=1", "data.workers=0"]
    project.run(
        *quick,
        "model=resnet",
        "task.precision=bf16",
        "task.clip=1",
        "data=digits,fashion_mnist",
        "++data.folder=none",
        code=1,
    )
    trained, missing = project.jobs()
    assert trained["metrics"]["loss"] < 2.3
    assert "dataset-fashion-mnist" in missing["failure"]["message"]
    project.run(*quick, "model=custom", "model._target_=mine.net", "optimizer=sgd", "optimizer.lr=0.1,1e30", code=1)
    trained, diverged = project.jobs()
    assert trained["result"] > 0.5
    assert "the loss is not finite" in diverged["failure"]["message"]


@pytest.mark.long
def test_compile(project):
    project.run("-l", "-n1", "task.epochs=1", "task.compile=true")
    assert project.jobs()[0]["result"] > 0.6


@pytest.mark.skipif(not Path("/usr/share/datasets/fashion-mnist").exists(), reason="needs dataset-fashion-mnist")
@pytest.mark.long
def test_the_mlp_reaches_the_published_accuracy_on_fashion_mnist(project):
    project.run("-l", "-n2", "-c", ROOT / "conf/experiments/fashion_mlp.txt")
    assert project.jobs()[0]["result"] >= 0.8833


@pytest.mark.long
def test_the_digits_are_scikit_learns():
    from sklearn.datasets import load_digits

    expected = load_digits()
    held_out = data.digits(train=False)
    assert (held_out.images.flatten(1) * 16).tolist() == expected.data[::5].tolist()
    assert data.digits(train=True).targets == [t for i, t in enumerate(expected.target) if i % 5]


def test_the_digits_need_no_other_package_and_every_fifth_is_held_out(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn", None)
    trained = data.digits(train=True)
    held_out = data.digits(train=False)
    assert (len(trained), len(held_out)) == (1437, 360)
    assert held_out.targets[:4] == [0, 5, 0, 5]
    assert trained.targets[:5] == [1, 2, 3, 4, 6]
    assert (trained.images.sum() + held_out.images.sum()) * 16 == 561_718


def test_a_config_of_an_earlier_release_gets_the_settings_that_it_lacks():
    config = OmegaConf.create({"task": {"parallel": "fsdp"}})
    OmegaConf.set_struct(config, True)
    upgrade.add_later_settings(config)
    assert config.task == {"parallel": "fsdp", "init_from": None}


HELPERS = """
    import torch, orchestrate
    me = orchestrate.init()
    model = torch.nn.Linear(1, 1)
    for step, batch in enumerate(orchestrate.loader(range(8), 2), 1):
        orchestrate.log(step=step, total=batch.sum())
        assert not orchestrate.should_stop()
    orchestrate.Checkpoints(model=model).save(step)
    print(f"{me.rank} of {me.world_size} resumes at {orchestrate.Checkpoints(model=model).load()}\\n", end="")
"""


def test_the_helpers_work_under_plain_python(project):
    assert project.python(project.write("helpers.py", HELPERS)).out == "0 of 1 resumes at 4\n"
    assert len((project.path / "metrics.jsonl").read_text().splitlines()) == 4


@pytest.mark.long  # In CI, the forked ranks of tests/training have torchrun's variables and no guard.
def test_the_helpers_work_under_torchrun(project):
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=2",
        "--rdzv-backend=c10d",
        "--rdzv-endpoint=127.0.0.1:0",
        "--local-addr=127.0.0.1",
    ]
    done = project.python(*torchrun, project.write("helpers.py", HELPERS), env={"GLOO_SOCKET_IFNAME": "lo"})
    assert sorted(done.out.splitlines()) == ["0 of 2 resumes at 2", "1 of 2 resumes at 2"]


@pytest.mark.long
def test_fsdp_has_ddps_losses_resumes_exactly_and_can_be_fine_tuned(project):
    project.copy("interruptible.py")
    launch = ["-n2", *RANDOM_EVERYTHING, "task.clip=1", "task.accumulate=2", "data.batch_size=180"]
    stop_in_mid_epoch(project, *launch, "task.parallel=fsdp")
    project.run("resume")
    resumed = project.jobs()[0]
    project.run("-l", *launch, "task.parallel=fsdp,ddp")
    fsdp, ddp = project.jobs()
    assert resumed["metrics"] == fsdp["metrics"] == pytest.approx(ddp["metrics"], rel=1e-3)
    project.run("-l", *launch, "task.epochs=1", "optimizer.lr=0", f"task.init_from={fsdp['dir']}/checkpoints/best.pt")
    assert project.jobs()[0]["metrics"]["loss"] < 1.05 * fsdp["metrics"]["loss"]
