"""What only real GPUs can show. `make test-gpu` runs these through gpu_report.py, which goes by the marks `problem`."""

import os

import pytest
from harness import log_of

pytestmark = pytest.mark.gpu
THREAD = "a loader's thread on GPU 0"
HANG = "a hang in the first collective"
SAMPLER = "a custom sampler"
LOGS = "a GPU for each task, with live logs"
RESUME = "a resume with no stray context"
CHECKS = "the training checks"


@pytest.fixture(autouse=True)
def real_gpus(project):
    project.env["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES")


@pytest.fixture
def ranks():
    """One card runs each test, but only two can show a context on the wrong one."""
    import torch

    return min(2, torch.cuda.device_count())


TOP = """
    import torch, orchestrate

    def from_all(value):
        values = [None] * torch.distributed.get_world_size()
        torch.distributed.all_gather_object(values, value)
        return values

    def contexts():
        return from_all([n for n in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(n)])
"""
ALL = "hydra.launcher.gpu_visibility=all"


@pytest.mark.problem(THREAD)
@pytest.mark.gpu(count=2)
def test_neither_a_loaders_thread_nor_one_of_ours_opens_another_gpu(project):
    body = """
        device = orchestrate.init().device
        items = torch.ones(8, 2)
        plain = torch.utils.data.DataLoader(items, num_workers=1, pin_memory=True)
        for loader in (orchestrate.loader(items, 2), plain):
            for batch in loader:
                torch.distributed.all_reduce(batch.to(device, non_blocking=True))
        time.sleep(12)  # The probe reads the flight recorder of a rank that stands still.
        return contexts()
    """
    project.run("-l", "-n2", "--app", project.app(body, TOP), ALL)
    assert project.jobs()[0]["result"] == [[0], [1]]


@pytest.mark.problem(HANG)
@pytest.mark.gpu(count=2)
def test_the_rank_that_keeps_the_others_in_their_first_collective_is_named(project):
    body = """
        torch.distributed.init_process_group("nccl")
        time.sleep(600 * rank)  # the culprit
        torch.distributed.all_reduce(one := torch.ones(1, device="cuda"))
        print(one)
    """
    project.run("-l", "-n2", "--app", project.app(body, TOP), "hydra.launcher.stall_kill_s=20", code=1)
    failure = project.jobs()[0]["failure"]
    assert failure["rank"] == 1
    assert "# the culprit" in failure["message"]


@pytest.mark.problem(SAMPLER)
def test_a_custom_sampler_is_sharded_and_not_replaced(project, ranks):
    body = """
        device = orchestrate.init().device
        torch.manual_seed(rank)
        loader = orchestrate.loader(range(100), 5, sampler=torch.utils.data.SubsetRandomSampler(range(10, 50)))
        return [from_all([item for batch in loader for item in batch.to(device).tolist()]) for _ in range(2)]
    """
    project.run("-l", f"-n{ranks}", "--app", project.app(body, TOP))
    first, second = ([item for part in each for item in part] for each in project.jobs()[0]["result"])
    assert sorted(first) == sorted(second) == list(range(10, 50))
    assert first != second


@pytest.mark.problem(LOGS)
def test_each_task_has_its_own_gpu_and_its_lines_show_while_it_runs(project, ranks):
    body = """
        device = orchestrate.init().device
        matrix = torch.ones(4096, 4096, device=device)
        print("computing")
        end = time.time() + 6
        while time.time() < end or not os.path.exists("go"):
            (matrix @ matrix).sum().item()
        return from_all([torch.cuda.device_count(), str(torch.cuda.get_device_properties(device).uuid)])
    """
    launch = project.start("-l", f"-n{ranks}", "--app", project.app(body, TOP), "hydra.launcher.gpu_visibility=own")
    launch.shows("computing", ranks)
    project.write("go", "")
    launch.ends()
    (job,) = project.jobs()
    assert [count for count, _ in job["result"]] == [1] * ranks
    assert len({uuid for _, uuid in job["result"]}) == ranks
    assert [gpu["is_idle"] for gpu in job["usage"]["gpus"]] == [False] * ranks


@pytest.mark.problem(RESUME)
def test_a_sharded_job_saves_in_the_background_and_resumes_without_a_stray_context(project, ranks):
    body = """
        from torch.distributed.fsdp import fully_shard
        device = orchestrate.init().device
        model = fully_shard(torch.nn.Linear(8, 8, device=device))
        optimizer = torch.optim.Adam(model.parameters())
        checkpoints = orchestrate.Checkpoints(model=model, optimizer=optimizer)
        start = checkpoints.load()
        model(torch.ones(2, 8, device=device)).sum().backward()
        optimizer.step()
        checkpoints.save(start + 1, background=True)
        checkpoints.wait()
        found = contexts()
        assert start, "the first attempt fails on purpose"
        return [start, found]
    """
    project.run("-l", f"-n{ranks}", "--app", project.app(body, TOP), ALL, code=1)
    assert "on purpose" in project.jobs()[0]["failure"]["message"]
    project.run("resume")
    assert project.jobs()[0]["result"] == [1, [[rank] for rank in range(ranks)]]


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


def test_the_frameworks_are_preloaded_without_touching_a_gpu(project):
    top = """
        os.environ["PYTORCH_ALLOC_CONF"] = "expandable_segments:True"
        import lightning, torch
        from transformers import Trainer
    """
    body = """
        torch.ones(2, device="cuda")
        return [segment["is_expandable"] for segment in torch.cuda.memory_snapshot()]
    """
    project.run("-l", "--app", project.app(body, top))
    [job] = project.jobs()
    assert job["start"] == {"warm": True, "reason": None}
    assert job["result"] == [True]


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
    assert "with nccl passed" in said
    assert "with gloo passed" in said
    assert "unknown to NVML" not in said


STRAYS = """
    torch.ones(1, device="cuda")
    thread = threading.Thread(target=lambda: torch.ones(1, device="cuda"))
    thread.start(), thread.join()
    torch.save(torch.ones(1, device="cuda:0"), f"{rank}.pt"), torch.load(f"{rank}.pt")
    contexts = sum(map(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count())))
    print(torch.cuda.current_device(), contexts)
    time.sleep(8)  # long enough for the guard to look
"""


@pytest.mark.problem(THREAD)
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


# NCCL refuses two ranks on one card, unless it takes them for separate hosts. The launcher is told to assign no GPU.
ON_ONE_CARD = """
    import datetime, os, sys, time
    rank = int(os.environ["RANK"])
    os.environ.update(CUDA_VISIBLE_DEVICES=os.environ["CARD"], NCCL_HOSTID=f"host{rank}", NCCL_IB_DISABLE="1")
    os.environ["TORCH_NCCL_BLOCKING_WAIT"] = str(int(sys.argv[1] == "blocking"))
    import torch, torch.distributed as dist
    case, one = sys.argv[1], torch.ones(1, device="cuda")
    dist.init_process_group("nccl", timeout=datetime.timedelta(seconds=25 if case == "watchdog" else 600))
    pair = dist.new_group([1, 2])
    if case != "connecting":
        dist.all_reduce(one), rank and dist.all_reduce(one, group=pair), torch.cuda.synchronize()
    if case == "batch":  # This one finishes, and must not be taken for the hang.
        ring = [dist.P2POp(dist.isend, one, (rank + 1) % 3), dist.P2POp(dist.irecv, one.clone(), (rank - 1) % 3)]
        [work.wait() for work in dist.batch_isend_irecv(ring)], torch.cuda.synchronize()
    if case == "assert" and rank == 2:
        one[torch.tensor([5], device="cuda")].item()
    if case == "size":
        one = torch.ones(1 + (rank == 2) * 10**6, device="cuda")
    elif rank == 2:
        time.sleep(600)  # the culprit
    if case == "chain" and rank == 1:
        dist.all_reduce(one, group=pair)
    elif case == "batch" and rank == 1:
        dist.batch_isend_irecv([dist.P2POp(dist.irecv, one, 2)])[0].wait()
    else:
        dist.all_reduce(one)
    one.sum().item()
"""


@pytest.mark.parametrize(
    ("case", "words"),
    [
        pytest.param("connecting", "# the culprit", marks=pytest.mark.problem(HANG)),
        *((case, "# the culprit") for case in ("chain", "batch", "watchdog", "blocking")),
        ("size", "1000001 Float elements"),
        ("assert", "device-side assert"),
    ],
)
def test_trouble_among_three_nccl_ranks_on_one_card_is_explained(project, case, words):
    card = (os.environ.get("CUDA_VISIBLE_DEVICES") or "0").split(",")[0]
    limits = ["stall_report_s=0"] if case == "watchdog" else ["stall_report_s=10", "stall_kill_s=20"]
    keys = [f"hydra.launcher.{key}" for key in ("gpus_per_node=0", *limits)]
    project.run(
        "-l", "-n3", "--script", project.write("s.py", ON_ONE_CARD), *keys, "--", case, env={"CARD": card}, code=1
    )
    failure = project.jobs()[0]["failure"]
    assert failure["rank"] == 2
    assert words in failure["message"]


def checked(project, ranks, case, *settings):
    script = project.copy("checks_on_gpu.py", "training_parts.py")
    project.run("-l", f"-n{ranks}", "--script", script, ALL, *settings, "--", case)
    (job,) = project.jobs()
    assert "job runs without" not in log_of(job, "rank0.err")
    assert not any("context" in warning for warning in job["warnings"])
    return job


@pytest.mark.problem(CHECKS)
def test_a_nan_on_the_gpu_has_its_step_and_its_rank(project, ranks):
    (finding,) = checked(project, ranks, "bad_batch")["findings"]
    assert (finding["check"], finding["step"], finding["ranks"]) == ("not_finite", 11, [ranks - 1])


@pytest.mark.problem(CHECKS)
@pytest.mark.parametrize(
    ("case", "count", "check"),
    [
        ("no_zero_grad", 1, "gradients_kept"),
        pytest.param("bypassed", 2, "replicas_differ", marks=pytest.mark.gpu(count=2)),
        pytest.param("same_data", 2, "same_batches", marks=pytest.mark.gpu(count=2)),
    ],
)
def test_a_mistake_on_the_gpu_is_found(project, case, count, check):
    assert [finding["check"] for finding in checked(project, count, case)["findings"]] == [check]


@pytest.mark.problem(CHECKS)
@pytest.mark.parametrize("case", ["scaled", "never_waits", "captured"])
def test_the_checks_leave_a_right_training_on_the_gpu_as_it_is(project, case):
    job = checked(project, 1, case)
    without = checked(project, 1, case, "hydra.launcher.checks=none")
    assert job["findings"] == []
    assert log_of(job, "rank0.out").split("checksum")[1] == log_of(without, "rank0.out").split("checksum")[1]
