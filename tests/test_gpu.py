"""What only real GPUs can show."""

import os

import pytest
from harness import log_of

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def real_gpus(project):
    project.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")


def test_the_default_task_trains_with_nccl_and_mixed_precision(project):
    watched = """
        import torch
        from orchestrate.reference import models

        def check(module, inputs, output):
            assert output.is_cuda and output.dtype != torch.float32 and torch.distributed.get_backend() == "nccl"

        def mlp(**keys):
            model = models.mlp(**keys)
            model.register_forward_hook(check)
            return model
    """
    project.write("watched.py", watched)
    project.run("-l", "model._target_=watched.mlp")
    assert project.jobs()[0]["result"] >= 0.96


def test_a_warm_rank_starts_cuda_and_then_safe_workers(project):
    body = """
        total = torch.ones(2, device="cuda").sum()
        forked_badly = lambda _: torch.cuda._is_in_bad_fork()
        loader = torch.utils.data.DataLoader([0], num_workers=1, pin_memory=True, collate_fn=forked_badly)
        return ["torch._dynamo" in sys.modules, int(total), *loader]
    """
    project.run("-l", "--app", project.app(body, "import torch"), "hydra.launcher.start_method=forkserver")
    assert project.jobs()[0]["result"] == [True, 2, False]


def test_a_forked_worker_that_needs_cuda_is_replaced_from_the_server(project):
    body = """
        torch.ones(1, device="cuda")
        on_gpu = lambda batch: int(torch.tensor(batch, device="cuda").sum())
        return list(torch.utils.data.DataLoader(range(4), num_workers=2, pin_memory=True, collate_fn=on_gpu))
    """
    assert "forked subprocess" in project.run("-l", "--app", project.app(body, "import torch")).err
    assert project.jobs()[0]["result"] == [0, 1, 2, 3]


def test_doctor_passes(project):
    said = project.run("doctor", "-l").out
    assert "with nccl passed" in said and "unknown to NVML" not in said


STRAYS = """
    torch.ones(1, device="cuda")
    thread = threading.Thread(target=lambda: torch.ones(1, device="cuda"))
    thread.start(), thread.join()
    torch.save(torch.ones(1, device="cuda:0"), f"{rank}.pt"), torch.load(f"{rank}.pt")
    contexts = sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
    print(torch.cuda.current_device(), contexts)
    time.sleep(8)  # long enough for the guard to look
"""


@pytest.mark.gpu(count=2)
@pytest.mark.parametrize(("visibility", "seen"), [("own", "0 1\n"), ("all", "1 2\n")])
def test_a_stray_context_is_impossible_or_named(project, visibility, seen):
    app = project.app(STRAYS, "import threading, torch")
    done = project.run("-l", "-n2", "--app", app, f"hydra.launcher.gpu_visibility={visibility}")
    assert log_of(project.jobs()[0], "rank1.out") == seen
    assert ("rank 1 holds a CUDA context" in done.err) == (visibility == "all")


@pytest.mark.gpu(count=2)
def test_a_rank_that_spins_in_nccl_makes_no_progress(project):
    body = """
        device = orchestrate.init().device
        torch.distributed.barrier()
        time.sleep(600 * rank)
        torch.distributed.all_reduce(one := torch.ones(1, device=device))
        print(one)
    """
    project.run(
        "-l", "-n2", "--app", project.app(body, "import torch, orchestrate"), "hydra.launcher.stall_kill_s=15", code=1
    )
    assert (project.jobs()[0]["failure"]["kind"], project.jobs()[0]["failure"]["rank"]) == ("hang", 1)
