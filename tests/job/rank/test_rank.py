import gzip
import json
import os
import re
from pathlib import Path

import pytest
from harness import COLD, log_of, stand_in_gpus

pytestmark = pytest.mark.slow
SHOW = "print('env', rank, __import__('json').dumps(AT_IMPORT))"
AT_IMPORT = "AT_IMPORT = dict(os.environ)"


def environments(done):
    found = {
        int(words[0]): json.loads(words[1])
        for line in done.out.splitlines()
        if "] env " in line
        for words in [line.split("] env ")[1].split(" ", 1)]
    }
    return [found[rank] for rank in sorted(found)]


@pytest.mark.parametrize(
    ("visible", "ranks", "mode", "expected"),
    [
        ("6,3", 2, "own", [("6", "0"), ("3", "0")]),
        (" GPU-ab , MIG-cd/1/0,", 2, "own", [("GPU-ab", "0"), ("MIG-cd/1/0", "0")]),
        ("6,3,5", 2, "all", [("6,3", "0"), ("6,3", "1")]),
        ("", 3, "own", [("", "0"), ("", "1"), ("", "2")]),
    ],
)
def test_each_rank_has_its_gpu_before_the_program_is_imported(project, visible, ranks, mode, expected):
    app = project.app(SHOW, top=AT_IMPORT)
    env = {"CUDA_VISIBLE_DEVICES": visible}
    start = [COLD] if visible == "6,3" else []
    done = project.run("-l", f"-n{ranks}", "--app", app, f"hydra.launcher.gpu_visibility={mode}", *start, env=env)
    assert [(e["CUDA_VISIBLE_DEVICES"], e["LOCAL_RANK"]) for e in environments(done)] == expected


def test_four_tasks_get_four_gpus_a_console_and_working_workers_despite_a_stale_shell(project):
    task = """
        import os, torch, torch.distributed as dist
        GPU = os.environ["CUDA_VISIBLE_DEVICES"]

        def run(cfg):
            dist.init_process_group("gloo")
            total = sum(torch.utils.data.DataLoader([1, 2], num_workers=cfg.data.workers))
            dist.all_reduce(total)
            stale = [name for name in os.environ if name.startswith(("SLURM_PROC", "SLURM_NTASKS", "PMI_"))]
            print(dist.get_rank(), "of", dist.get_world_size(), "on", GPU, int(total), stale)
    """
    project.write("mine.py", task)
    stale = {
        "SLURM_PROCID": "0",
        "SLURM_NTASKS": "1",
        "RANK": "7",
        "WORLD_SIZE": "9",
        "MASTER_PORT": "1",
        "PMI_RANK": "0",
    }
    done = project.run("-l", "task._target_=mine.run", "data.workers=2", env=stand_in_gpus(4) | stale)
    assert sorted(done.out.splitlines()) == [f"[rank {r}] {r} of 4 on {r} 12 []" for r in range(4)]
    assert "rank 3 on" in done.err
    assert "GPU 3" in done.err
    assert done.err.count("CPU-only build") == (not __import__("torch").version.cuda)


def test_a_program_that_names_its_gpus_at_import_still_gives_each_rank_one(project):
    app = project.app("print(os.environ['CUDA_VISIBLE_DEVICES'])", top="os.environ['CUDA_VISIBLE_DEVICES'] = '4,5'")
    done = project.run("-l", "-n2", "--app", app, "hydra.launcher.gpu_visibility=own")
    assert sorted(done.out.splitlines()) == ["[rank 0] 4", "[rank 1] 5"]


@pytest.mark.long
def test_the_users_thread_count_is_kept(project):
    app = project.app("print(torch.get_num_threads(), os.environ['OMP_NUM_THREADS'])", top="import torch")
    assert project.run("-l", "--app", app, env={"OMP_NUM_THREADS": "1"}).out == "[rank 0] 1 1\n"


STATE = """
    import atexit, gzip, random, signal, threading, multiprocessing
    import numpy, threadpoolctl, torch

    class Noisy:
        def __del__(self):
            print("destructor")
"""
OBSERVE = """
    global KEPT, PLAIN, PACKED
    KEPT, PLAIN, PACKED = Noisy(), open(f"plain{cfg.n}", "w"), gzip.open(f"packed{cfg.n}.gz", "wt")
    PLAIN.write("unflushed"), PACKED.write("unflushed")
    atexit.register(print, "atexit")
    threading.Thread(target=lambda: (time.sleep(0.2), print("thread"))).start()
    per_job = ("MASTER_PORT", "TORCHELASTIC_RUN_ID", "SUBMITIT_", "ORCHESTRATE_", "TORCHIND")
    state = {
        "env": {k: v for k, v in os.environ.items() if not k.startswith(per_job)},
        "signals": {str(s): str(signal.getsignal(s)) for s in signal.valid_signals()},
        "blocked": sorted(signal.pthread_sigmask(signal.SIG_BLOCK, [])),
        "threads": [torch.get_num_threads(), *sorted(p["num_threads"] for p in threadpoolctl.threadpool_info())],
        "python threads": threading.active_count() - 1,
        "start method": multiprocessing.get_start_method(allow_none=True),
        "leftover": hasattr(torch, "leftover"),
        "gc": __import__("gc").isenabled(),
        "path": sys.path,
    }
    torch.leftover = True
    draws = [torch.rand(1).item(), numpy.random.rand(), random.random()]
    return {"state": state, "draws": draws, "warm": "torch._dynamo" in sys.modules}
"""


@pytest.mark.long
def test_a_warm_rank_is_like_a_cold_one(project):
    app = project.app(OBSERVE, top=STATE)
    per_job = ["+warm=true,true,false", "hydra.launcher.warm_start=${warm}", "+n=${hydra:job.num}"]
    sizes = ["hydra.launcher.array_parallelism=1", "hydra.launcher.cpus_per_task=1"]
    done = project.run("-l", "--app", app, *per_job, *sizes)
    warm, later, cold = (job["result"] for job in project.jobs())
    assert (warm["warm"], later["warm"], cold["warm"]) == (True, True, False)
    assert warm["state"] == later["state"] == cold["state"]
    assert len({draw for result in (warm, later, cold) for draw in result["draws"]}) == 9
    for n in range(3):
        assert [line.split("] ")[1] for line in done.out.splitlines() if f"job {n}" in line] == [
            "thread",
            "atexit",
            "destructor",
        ]
        assert (project.path / f"plain{n}").read_text() == "unflushed"
        assert gzip.decompress((project.path / f"packed{n}.gz").read_bytes()) == b"unflushed"


@pytest.mark.long
def test_ranks_with_four_threads_are_forked_warm_and_have_clean_workers(project):
    body = """
        torch.ones(1 << 22).sum()
        parents = {int(p) for p in torch.utils.data.DataLoader([0], num_workers=1, collate_fn=lambda _: os.getppid())}
        print(torch.get_num_threads(), "torch._dynamo" in sys.modules, os.getpid() in parents)
    """
    app = project.app(body, top="import numpy, torch\nnumpy.ones((300, 300)) @ numpy.ones((300, 300))")
    done = project.run(
        "-l",
        "-n2",
        "--app",
        app,
        "hydra.launcher.start_method=forkserver",
        env={"OMP_NUM_THREADS": "4", "MKL_DYNAMIC": "false"},
    )
    assert sorted(done.out.splitlines()) == ["[rank 0] 4 True False", "[rank 1] 4 True False"]


def test_a_variable_that_torch_reads_at_import_makes_the_rank_start_cold(project):
    app = project.app("print('torch' in sys.modules, os.environ['TORCH_LOGS'])")
    assert project.run("-l", "--app", app, "+hydra.job.env_set.TORCH_LOGS=dynamo").out == "[rank 0] False dynamo\n"


WITH_TORCH = """
    import concurrent.futures, gc, psutil, socket, torch, torch.distributed as dist, orchestrate

    def joins_twice():
        for _ in range(2):
            dist.init_process_group("gloo")
            dist.barrier()
            job = psutil.Process().parent().parent().children(recursive=True)
            listening = {c.laddr.ip for p in job for c in p.net_connections("tcp") if c.status == "LISTEN"}
            dist.barrier()
            dist.destroy_process_group()
        return sorted(listening)

    def destroys_groups():
        dist.init_process_group("gloo")
        counts = []
        for _ in range(8):
            group = dist.new_group()
            torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1), process_group=group)
            dist.destroy_process_group(group)
            gc.collect()
            counts.append([psutil.Process().num_threads(), psutil.Process().num_fds()])
        return counts

    def sees_all():
        look = lambda *_: os.environ["CUDA_VISIBLE_DEVICES"]
        in_thread = concurrent.futures.ThreadPoolExecutor().submit(look).result()
        (in_worker,) = torch.utils.data.DataLoader([0], num_workers=1, collate_fn=look)
        in_child = os.popen("echo $CUDA_VISIBLE_DEVICES").read().strip()
        print(in_thread, in_worker, in_child, len(torch.cuda._parse_visible_devices()))

    sees_own = sees_all

    def meets_elsewhere():
        place = {"rank": int(os.environ["RANK"]), "world_size": 2}
        dist.init_process_group("gloo", f"file://{os.getcwd()}/meet", **place)
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            ports = [probe.getsockname()[1]]
        dist.broadcast_object_list(ports)
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"tcp://127.0.0.1:{ports[0]}", **place)
        dist.barrier()

    def crashes_while_saving():
        orchestrate.Checkpoints(model=torch.nn.Linear(2000, 2000)).save(1, background=True)
        raise ValueError("bad batch")

    def has_a_cuda_build():
        torch.version.cuda = torch.version.cuda or "13.0"
        orchestrate.init()
"""


@pytest.fixture(scope="module")
def with_torch(shared_project):
    """One launch has all these cases, as importing torch takes longer than they do."""
    app = shared_project.app("return globals()[cfg.case]()", WITH_TORCH)
    cases = "joins_twice,destroys_groups,sees_all,sees_own,has_a_cuda_build,meets_elsewhere,crashes_while_saving"
    keys = [f"+case={cases}", "+modes.sees_own=own", "+ranks.crashes_while_saving=1"]
    keys += ["hydra.launcher.tasks_per_node='${oc.select:ranks.${case},2}'"]
    keys += ["hydra.launcher.gpu_visibility='${oc.select:modes.${case},all}'"]
    shared_project.run("-l", "--app", app, *keys, env={"CUDA_VISIBLE_DEVICES": "93,94"}, code=1)
    return shared_project.cases()


def test_a_program_may_meet_at_an_address_of_its_own(with_torch):
    assert with_torch["meets_elsewhere"]["state"] == "completed"


def test_a_save_in_the_background_outlives_a_crash(with_torch):
    job = with_torch["crashes_while_saving"]
    assert "bad batch" in job["failure"]["message"]
    assert list(Path(job["dir"]).glob("checkpoints/step-*.pt"))


def test_one_node_listens_on_loopback_only_and_a_rank_can_join_twice(with_torch):
    assert with_torch["joins_twice"]["result"] == ["127.0.0.1"]


@pytest.mark.long
def test_30_short_ddp_jobs_that_end_with_a_bare_destroy_all_finish(project):
    body = """
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 8))
        optimizer = torch.optim.AdamW(model.parameters())
        for _ in range(3):
            model(torch.ones(4, 8)).sum().backward()
            optimizer.step()
        dist.destroy_process_group()
    """
    app = project.app(body, top="import torch, torch.distributed as dist")
    project.start("-l", "-n2", "--app", app, "+n=range(30)", "hydra.launcher.timeout_min=1").ends()
    assert [job["state"] for job in project.jobs()] == ["completed"] * 30


def test_secrets_in_the_environment_are_written_nowhere(project):
    secret = os.urandom(8).hex()
    app = project.app("assert os.environ['TOKEN'] == os.environ['COPY'] == cfg.token and rank == 0")
    uses = ["+token=${oc.env:TOKEN}", "+hydra.job.env_set.COPY=${oc.env:TOKEN}", "hydra.output_subdir=null"]
    project.run("-l", "-n2", "--app", app, *uses, "+n=1,2", COLD, env={"TOKEN": secret}, code=1)
    assert project.jobs()[0]["failure"]["rank"] == 1
    files = [os.path.join(folder, name) for folder, _, names in os.walk(project.path) for name in names]
    assert [
        file for file in files if os.path.isfile(file) and secret.encode() in (project.path / file).read_bytes()
    ] == []


@pytest.mark.parametrize(
    ("case", "seen"), [("sees_own", ["93 93 93 1\n", "94 94 94 1\n"]), ("sees_all", ["93,94 93,94 93,94 2\n"] * 2)]
)
def test_threads_workers_and_children_see_the_gpus_that_the_rank_sees(with_torch, case, seen):
    """Under `own`, neither a loader's own thread nor torch.load of a cuda:0 file can reach another's."""
    assert [log_of(with_torch[case], f"rank{rank}.out") for rank in range(2)] == seen


def test_a_cuda_build_that_cannot_use_its_gpu_fails_rather_than_train_on_the_cpu(with_torch):
    assert re.search(
        r"was given GPU 9[34], but CUDA cannot use it", with_torch["has_a_cuda_build"]["failure"]["message"]
    )


def test_local_rank_names_the_ranks_first_gpu_and_the_users_variables_stay(project):
    own = dict.fromkeys(["MASTER_KEY", "PMI_TOKEN", "SLURM_ACCOUNT", "SUBMITIT_NOTES"], "mine")
    launch = ["-l", "-n2", "--app", project.app(SHOW, top=AT_IMPORT), "hydra.launcher.gpus_per_task=2"]
    found = environments(project.run(*launch, env=stand_in_gpus(4) | own))
    assert [env["LOCAL_RANK"] for env in found] == ["0", "2"]
    assert own.items() <= found[1].items()


def test_destroyed_groups_leave_no_threads_or_descriptors(with_torch):
    counts = with_torch["destroys_groups"]["result"]
    assert all(last <= early + 1 for early, last in zip(counts[2], counts[-1], strict=True))


def test_a_result_that_cannot_be_kept_is_not_lost_in_silence(project):
    app = project.app("return [(n for n in []), {1}][cfg.n]")
    said = project.run("-l", "--app", app, "+n=0,1").err
    assert "job 0: its result cannot be pickled" in said
    assert "job 1: its result, {1}, cannot be stored as JSON" in said
