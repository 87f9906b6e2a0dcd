import itertools
import json
import os

import pytest
from harness import ROOT, stand_in_gpus
from submitit.core.utils import FailedJobError, UncompletedJobError

from orchestrate.backends.local import leases
from orchestrate.backends.submitit_job import QueuedJob
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused

HOLDS = """
    began = time.time()
    print("holding")
    while not os.path.exists("go"):
        time.sleep(0.05)
    time.sleep(0.3)
    return [os.environ["CUDA_VISIBLE_DEVICES"].split(","), began, time.time()]
"""


def overlapping(results):
    return [(a[0], b[0]) for a, b in itertools.combinations(results, 2) if a[1] < b[2] and b[1] < a[2]]


def nvml(project, devices):
    project.write("gpus.new", json.dumps(devices))
    os.replace(project.path / "gpus.new", project.path / "gpus.json")
    return {
        "CUDA_VISIBLE_DEVICES": None,
        "PYTHONPATH": str(ROOT / "tests/stand_ins"),
        "GPUS": str(project.path / "gpus.json"),
    }


@pytest.mark.slow
def test_two_launches_use_all_four_gpus_and_never_share_one(project):
    launch = ["-l", "-n2", "--app", project.app(HOLDS), "+n=range(4)"]
    first = project.start(*launch, "--name=a", env=stand_in_gpus(4))
    first.shows("holding", 4)
    second = project.start(*launch, "--name=b", env=stand_in_gpus(4))
    second.shows("job 0 waits for 2 GPU(s): another launch of yours holds GPU 0,1,2,3")
    project.write("go", "")
    first.ends()
    second.ends()
    results = [job["result"] for name in "ab" for job in project.jobs(name)]
    assert len(results) == 8
    assert overlapping(results)
    assert all(sorted(one + other) == ["0", "1", "2", "3"] for one, other in overlapping(results))


def test_a_lease_ends_with_its_holder_however_it_dies(project):
    launch = ["-l", "--app", project.app(HOLDS)]
    first = project.start(*launch, env=stand_in_gpus(1))
    first.shows("holding")
    doomed = project.processes()
    second = project.start(*launch, env=stand_in_gpus(1))
    second.shows("waits for 1 GPU")
    for process in doomed:
        if process.is_running():
            process.kill()
    first.wait()
    second.shows("holding")
    assert "waits for" not in project.run("logs").err
    project.write("go", "")
    second.ends()


def test_jobs_per_gpu_packs_jobs_and_spreads_them_first(project):
    launch = project.start(
        "-l", "--app", project.app(HOLDS), "+n=range(5)", "hydra.launcher.jobs_per_gpu=2", env=stand_in_gpus(2)
    )
    launch.shows("holding", 4)
    assert [job["state"] for job in project.jobs()] == ["running"] * 4 + ["pending"]
    project.write("go", "")
    launch.ends()
    assert [job["result"][0] for job in project.jobs()[:4]] == [["0"], ["1"], ["0"], ["1"]]


def test_without_gpus_cores_bound_the_queue_and_the_rank_count_can_be_swept(project):
    project.write("go", "")
    cores = len(os.sched_getaffinity(0))
    sizes = f"+n={cores + 1},1,{cores}"
    done = project.run("-l", "--app", project.app(HOLDS), sizes, "hydra.launcher.tasks_per_node=${n}")
    assert done.out.count("holding") == 2 * cores + 2
    assert not overlapping([job["result"] for job in project.jobs()])


@pytest.mark.slow
def test_gpus_come_from_nvml_and_busy_ones_are_passed_over_unless_named(project):
    project.write("go", "")
    env = nvml(
        project, [{"uuid": "GPU-a", "pids": [1]}, {"uuid": "GPU-b"}, {"uuid": "GPU-c", "mig": ["MIG-x", "MIG-y"]}]
    )
    launch = ["-l", "--app", project.app(HOLDS)]
    said = project.run(*launch, "hydra.launcher.tasks_per_node=auto", env=env).err
    assert "rank 2 on" in said
    assert "GPU MIG-y" in said
    assert "NCCL cannot join MIG slices" in said
    assert project.jobs()[0]["result"][0] == ["GPU-b"]
    project.run(*launch, env=env | {"CUDA_VISIBLE_DEVICES": "0"})

    waiting = project.start(*launch, "-n4", env=env)
    waiting.shows("process 1 computes on GPU-a (to use it anyway, name it in CUDA_VISIBLE_DEVICES)")
    nvml(project, [{"uuid": f"GPU-{name}"} for name in "abcd"])
    waiting.ends()


@pytest.mark.slow
def test_an_index_and_a_uuid_name_the_same_lease(project):
    env = nvml(project, [{"uuid": "GPU-a"}])
    launch = ["-l", "--app", project.app(HOLDS)]
    first = project.start(*launch, env=env | {"CUDA_VISIBLE_DEVICES": "0"})
    first.shows("holding")
    second = project.start(*launch, env=env)
    second.shows("another launch of yours holds")
    project.write("go", "")
    first.ends()
    second.ends()


@pytest.mark.slow
@pytest.mark.long
def test_a_context_on_another_ranks_gpu_is_named(project):
    env = nvml(project, [{"uuid": "GPU-a"}, {"uuid": "GPU-b"}])
    launch = project.start(
        "-l",
        "-n2",
        "--app",
        project.app(f"print('pid', rank, os.getpid())\n{HOLDS.replace(chr(10) + '    ', chr(10))}"),
        env=env,
    )
    launch.shows("holding", 2)
    pid = int(launch.out.split("pid 1 ")[1].split()[0])
    nvml(project, [{"uuid": "GPU-a", "pids": [pid]}, {"uuid": "GPU-b", "pids": [pid]}])
    launch.shows("rank 1 holds a CUDA context on GPU 0")
    project.write("go", "")
    assert "gpu_visibility=own" in launch.ends().err


def test_submitits_job_interface_reads_and_cancels_a_queued_job(project):
    launch = project.start("-l", "--app", project.app(HOLDS), "hydra.sweep.dir=run")
    launch.shows("holding")
    job = QueuedJob(RunFolder(project.path / "run").path, "0")
    assert (job.state, job.done()) == ("RUNNING", False)
    job.cancel()
    job.wait()
    assert (job.state, launch.ends(1).returncode) == ("CANCELLED", 1)
    with pytest.raises(UncompletedJobError):
        job.result()


def test_submitits_job_has_its_result_its_output_and_its_error(project):
    app = project.app("print('hello')\nreturn (2 / cfg.n, 'a tuple')")
    project.run("-l", "--app", app, "+n=1,0", "hydra.sweep.dir=run", code=1)
    good, bad = (QueuedJob(project.path / "run", number) for number in "01")
    assert (good.result(), good.stdout(), good.exception()) == ((2, "a tuple"), "hello\n", None)
    with pytest.raises(FailedJobError, match="ZeroDivisionError"):
        bad.result()


@pytest.mark.parametrize("trap", ["link", "open to all"])
def test_a_lease_folder_that_others_control_is_refused(tmp_path, monkeypatch, trap):
    (tmp_path / "theirs").mkdir()
    (tmp_path / "theirs").chmod(0o777 if trap == "open to all" else 0o700)
    (tmp_path / "link").symlink_to("theirs")
    monkeypatch.setenv(leases.FOLDER_VARIABLE, str(tmp_path / ("link" if trap == "link" else "theirs")))
    with pytest.raises(Refused, match=leases.FOLDER_VARIABLE):
        leases.folder()


@pytest.mark.parametrize(
    ("shell", "expected"),
    [
        ({"ROCR_VISIBLE_DEVICES": "2,3"}, ["2", "3"]),
        ({"ROCR_VISIBLE_DEVICES": "4,5,6", "HIP_VISIBLE_DEVICES": "2,0"}, ["6", "4"]),
    ],
)
def test_each_rank_gets_an_amd_gpu(project, shell, expected):
    app = project.app("print(*(f'{k}={v}' for k, v in os.environ.items() if k.endswith('VISIBLE_DEVICES')))")
    own = "hydra.launcher.gpu_visibility=own"
    done = project.run("-l", "-n2", "--app", app, own, env=shell | {"CUDA_VISIBLE_DEVICES": None})
    assert sorted(done.out.splitlines()) == [f"[rank {r}] ROCR_VISIBLE_DEVICES={id}" for r, id in enumerate(expected)]


def test_gpus_that_nvml_found_are_named_by_index_in_its_order(project):
    env = nvml(project, [{"uuid": "GPU-a", "pids": [1]}, {"uuid": "GPU-b"}])
    app = project.app("return [os.environ['CUDA_VISIBLE_DEVICES'], os.environ['CUDA_DEVICE_ORDER']]")
    project.run("-l", "--app", app, env=env)
    assert project.jobs()[0]["result"] == ["1", "PCI_BUS_ID"]


@pytest.mark.parametrize(
    ("build", "launch", "words"),
    [
        ("cuda = '13.0'", ["-l"], "CUDA_VISIBLE_DEVICES in this shell allow none"),
        ("cuda = None\nhip: str = '7.0'", ["-g"], "it asks for none"),
        ("cuda = '13.0'", ["-l", "hydra.launcher.gpus_per_node=0"], None),
    ],
)
def test_a_gpu_build_on_the_cpu_is_told_why(project, build, launch, words):
    project.write("torch/__init__.py", "")
    project.write("torch/version.py", build)
    said = project.run(*launch, "--dry-run", "--app", project.app("pass")).err
    assert words in said if words else "CPU" not in said


def test_a_rank_does_not_walk_the_records_of_the_other_jobs_in_its_sweep(project):
    app = project.app("import gc; return sum(type(each).__name__ == 'Job' for each in gc.get_objects())")
    project.run("-l", "--app", app, "+n=0", "--name=lone")
    project.run("-l", "--app", app, "+n=range(6)", "--name=sweep")
    assert [job["result"] for job in project.jobs("sweep")] == [project.jobs("lone")[0]["result"]] * 6
