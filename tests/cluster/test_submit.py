import os
import re
import shutil
import signal
import sys

import pytest
from harness import ROOT, lab, slurm, wait_for

pytestmark = pytest.mark.cluster
WAITS = "print('up', cfg.get('n', ''))\nwhile 'go' not in os.listdir():\n    time.sleep(0.1)\nprint('done')"


@pytest.mark.long
def test_the_default_task_trains_on_two_nodes(project):
    done = project.run("-g", "--nodes=2", "-n2")
    assert "rank 1 on node1, GPU 1; rank 2 on node2, GPU 0" in done.err
    assert all(f"[rank {rank}] epoch 15/15" in done.out for rank in range(4))
    assert project.jobs()[0]["result"] >= 0.96


@pytest.mark.parametrize("request_", ["gpus_per_node=2", "gres=gpu:2", "gpus_per_task=1"])
def test_each_way_of_asking_ends_with_a_gpu_for_each_rank(project, request_):
    app = project.app(
        "print(os.environ['CUDA_VISIBLE_DEVICES'], submitit.JobEnvironment().global_rank)", "import submitit"
    )
    done = project.run("-g", "-n2", "--app", app, f"hydra.launcher.{request_}", "hydra.launcher.gpu_visibility=own")
    assert sorted(done.out.splitlines()) == ["[rank 0] 0 0", "[rank 1] 1 1"]


def test_a_sweep_goes_as_arrays_split_by_size_and_resources_within_its_parallelism(project):
    app = project.app("began = time.time()\ntime.sleep(1)\nreturn [os.environ['WORLD_SIZE'], began, time.time()]")
    sweep = [
        "+n=1,2",
        "+seed=range(5)",
        "hydra.launcher.tasks_per_node=${oc.select:n,1}",
        "hydra.launcher.array_parallelism=3",
    ]
    project.python(app, "-m", "hydra/launcher=orchestrate_slurm", *sweep)
    jobs = project.jobs()
    assert len({job["slurm_id"].split("_")[0] for job in jobs}) == 4  # the cluster's arrays hold four
    assert [job["result"][0] for job in jobs] == ["1"] * 5 + ["2"] * 5
    assert max(sum(other["result"][1] <= job["result"][1] < other["result"][2] for other in jobs) for job in jobs) <= 3


@pytest.mark.long
def test_two_jobs_on_one_node_have_their_own_ports(project):
    body = "dist.init_process_group('gloo')\nprint('joined', os.environ['MASTER_PORT'])\n" + WAITS
    launch = project.start(
        "-g",
        "-n2",
        "--app",
        project.app(body, "import torch.distributed as dist"),
        "+n=0,1",
        "hydra.launcher.exclude=node2",
    )
    launch.shows("up", 4)
    project.write("go", "")
    assert len({line.split()[-1] for line in launch.ends().out.splitlines() if "joined" in line}) == 2


@pytest.mark.parametrize(
    ("args", "slurms_words", "key"),
    [
        (["-p", "nope"], "partition", "partition"),
        (["--nodes=3"], "", "nodes"),
        (["-n5"], "node configuration", "gpus_per_node"),
    ],
)
def test_what_can_never_run_is_refused(project, args, slurms_words, key):
    said = project.refused("-g", *args)
    assert slurms_words in said
    assert key in said.splitlines()[-1]
    assert not list(project.path.glob("outputs/*/*"))


@pytest.mark.long
def test_a_job_waits_for_nodes_that_are_out_of_service(project):
    app = project.app("pass")
    slurm("scontrol", "update", "nodename=node2", "state=drain", "reason=maintenance")
    try:
        for impossible in ("nodes=3", "gpus_per_node=5", "cpus_per_task=9", "mem_gb=100"):
            keys = ["hydra.launcher.nodes=2", f"hydra.launcher.{impossible}"]
            assert "Slurm refuses" in project.refused("-g", "--app", app, *keys)
        launch = project.start("-g", "--app", app, "--nodes=2")
        launch.shows("job 0 pending: ")
    finally:
        slurm("scontrol", "update", "nodename=node2", "state=resume")
    launch.ends()


def test_names_and_comments_stay_text(project):
    text = """it's 100%j "$(touch pwned)" `x` # y"""
    comment = "hydra.launcher.comment='{}'".format(text.replace("'", "\\'"))
    launch = project.start(
        "-g", "--app", project.app(WAITS), "--name", "a 'b' $HOME é", comment, comment.replace("comment", "name")
    )
    launch.shows("up")
    assert slurm("squeue", "-h", "-o", "%j|%k") == f"{text}|{text}"
    project.write("go", "")
    launch.ends()
    assert not (project.path / "pwned").exists()


def test_from_inside_an_allocation(project):
    app = project.app(
        "print(os.environ['CUDA_VISIBLE_DEVICES'], os.environ['WORLD_SIZE'], 'SLURM_PROCID' in os.environ)"
    )
    inside = [
        "srun",
        "--gpus-per-node=2",
        "--cpus-per-task=2",
        "--mem=1G",
        "-w",
        "node1",
        sys.executable,
        ROOT / "launch.py",
        "--app",
        app,
    ]
    own = ["hydra.launcher.gpu_visibility=own", "hydra.launcher.warm_start=false"]
    done = project.spawn(*inside, "-l", "-n2", *own).ends()
    assert sorted(done.out.splitlines()) == ["[rank 0] 0 2 False", "[rank 1] 1 2 False"]
    done = project.spawn(*inside, "-g", "--nodes=2", "hydra.launcher.gpus_per_node=1", *own).ends()
    assert sorted(done.out.splitlines()) == ["[rank 0] 2 2 True", "[rank 1] 0 2 True"]


def test_a_crash_on_the_second_node_frees_the_allocation(project):
    app = project.app("assert rank != 3, 'bad batch'\ntime.sleep(600)")
    said = project.run("-g", "--nodes=2", "-n2", "--app", app, "hydra.launcher.max_restarts=1", code=1).err
    assert said.count("job 0 failed: rank 3 (node2, CPU) raised AssertionError: bad batch") == 2
    (job,) = project.jobs()
    wait_for(lambda: slurm("sacct", "-nPX", "-o", "State", "-j", job["slurm_id"]) == "FAILED")


def test_a_hang_across_nodes_names_its_rank_and_line(project):
    app = project.copy("hangs.py")
    project.run("-g", "--nodes=2", "--app", app, "+case=worker", "hydra.launcher.stall_kill_s=4", code=1)
    failure = project.jobs()[0]["failure"]
    assert failure["message"].startswith("rank 1 (node2) has not entered")
    assert "# in the worker" in failure["message"]


def test_a_failing_setup_line_is_shown(project):
    project.write("profile", "false\nexport FROM_SETUP=yes")
    setup = "hydra.launcher.setup=['source profile','echo $FROM_SETUP >&2','no-such-module load']"
    said = project.run("-g", "--app", project.app("pass"), setup, code=1).err
    assert "  yes\n" in said
    assert "a setup line failed: no-such-module load" in said
    assert project.jobs()[0]["failure"]["kind"] == "scheduler"


def test_detach_follow_interrupt_cancel_and_resume(project):
    project.run("-g", "--app", project.app(WAITS), "+n=0,1", "hydra.launcher.array_parallelism=1", "--detach")
    follower = project.start("logs", "-f")
    follower.shows("up 0")
    follower.shows("job 1 pending: it waits for earlier jobs of its sweep")
    follower.send_signal(signal.SIGINT)
    follower.ends(130)
    assert "app.py" in project.run("stacks").out
    project.run("cancel", "--job=0")
    project.write("go", "")
    project.run("logs", "-f", code=1)
    assert [job["state"] for job in project.jobs()] == ["cancelled", "completed"]
    project.run("resume", "hydra.launcher.mem_gb=3")
    jobs = project.jobs()
    assert [(job["state"], job["attempts"]) for job in jobs] == [("completed", 2), ("completed", 1)]
    assert "MinMemoryNode=3G" in slurm("scontrol", "show", "job", jobs[0]["slurm_id"])


@pytest.mark.long
def test_ctrl_c_leaves_the_job_running_and_a_silent_controller_is_outlived(project):
    launch = project.start("-g", "--app", project.app(WAITS))
    launch.shows("up")
    launch.send_signal(signal.SIGINT)
    assert "launch.py logs -f outputs/app/" in launch.ends(130).err
    follower = project.start("logs", "-f")
    follower.shows("up")
    # Not killed: if it had not yet saved that the job runs, it would launch it again, and drain the node over that.
    slurm("scontrol", "shutdown", "slurmctld")
    try:
        follower.shows("job 0 running: ")
    finally:
        lab("revive", "head")
    project.write("go", "")
    assert "done" in follower.ends().out


def test_scancel_from_outside_is_noticed_without_sacct(project):
    (project.path / "bin").mkdir()
    for name in ("sbatch", "srun", "squeue", "scontrol", "scancel", "cat"):
        os.symlink(shutil.which(name), project.path / "bin" / name)
    launch = project.start(
        "-g",
        "--app",
        project.app(WAITS),
        "+n=0,1",
        "hydra.launcher.array_parallelism=1",
        env={"PATH": str(project.path / "bin")},
    )
    launch.shows("up")
    slurm("scancel", project.jobs()[0]["slurm_id"].split("_")[0])
    launch.ends(1)
    assert [(job["state"], job["attempts"]) for job in project.jobs()] == [("cancelled", 1), ("cancelled", 0)]


@pytest.mark.long
def test_a_dead_node_is_noticed(project):
    launch = project.start(
        "-g",
        "--app",
        project.app(WAITS),
        "hydra.launcher.exclude=node1",
        "+hydra.launcher.additional_parameters.no-requeue=true",
    )
    launch.shows("up")
    lab("crash", "node2")
    try:
        assert "ended as NODE_FAIL" in launch.ends(1).err
        assert project.jobs()[0]["failure"]["host"] == "node2"
    finally:
        lab("revive", "node2")


@pytest.mark.long
def test_doctor_checks_an_allocation(project):
    said = project.run("doctor", "-g", "--nodes=2", env={"GLOO_SOCKET_IFNAME": "nope0"}, code=1).out
    assert "2 node(s) see the run folder" in said
    assert "It passed with GLOO_SOCKET_IFNAME=eth0" in said
    listed, polled = re.search(r"after ([\d.]+) s in a listing, and after \D*([\d.]+) s", said).groups()
    assert float(listed) < float(polled) - 1


def test_a_job_of_one_rank_stays_one_when_it_goes_on_without_its_gpu(project):
    app = project.app("assert 'SLURM_JOB_ID' not in os.environ\nreturn os.environ['WORLD_SIZE']")
    project.run("-g", "--app", app, "hydra.launcher.gpus_per_node=1", code=1)
    assert "on 1 GPU(s) resumes as 1 rank(s) on the CPU" in project.run("resume", "-l").err
    assert project.jobs()[0]["result"] == "1"
