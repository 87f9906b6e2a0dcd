"""Slurm and its file system as sites set them up."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time

import pytest
from harness import on_another_host, slurm, wait_for
from stages import drivers
from variants import long

pytestmark = pytest.mark.cluster
WAITS = "print('up', os.getppid())\nwhile 'go' not in os.listdir():\n    time.sleep(0.1)"


def with_commands(project, **scripts):
    for name, script in scripts.items():
        (project.path / project.write(f"bin/{name}", f"#!/bin/sh\n{script}")).chmod(0o755)
    return {"PATH": f"{project.path}/bin:{os.environ['PATH']}"}


@pytest.mark.parametrize(
    "commands",
    [
        {"squeue": "true", "sacct": "true"},
        {"squeue": "echo ${*##*=} | sed 's/.* //; s/$/|COMPLETED|None/'", "scontrol": "echo ClusterName = other"},
    ],
    ids=["hidden", "another cluster"],
)
def test_a_host_that_cannot_see_a_job_does_not_change_its_fate(project, commands):
    app = project.app("return 'ran'")
    blind = with_commands(project, **commands)
    project.run("-g", "--app", app, "--detach", "+hydra.launcher.additional_parameters.hold=true")
    assert all("1 unknown" in project.run(verb, env=blind).out for verb in ("status", "list"))
    assert "cannot be seen from here" in project.refused("resume", env=blind)
    slurm("scontrol", "release", project.jobs()[0]["slurm_id"])
    project.run("wait")
    assert project.jobs()[0]["result"] == "ran"


def test_what_is_typed_beats_the_sites_variables_and_they_fill_the_rest(project):
    site = {"SBATCH_PARTITION": "high", "SBATCH_TIMELIMIT": "7", "SBATCH_OUTPUT": "/nowhere/x"}
    app = project.app("return os.popen('squeue -h -o %P/%l -j $SLURM_JOB_ID').read().strip()")
    project.run("-g", "-p", "low", "--app", app, env=site)
    assert project.jobs()[0]["result"] == "low/7:00"
    project.run("-g", "--app", app, "hydra.launcher.timeout_min=60", env=site)
    assert project.jobs()[0]["result"] == "high/1:00:00"


@pytest.mark.long
def test_a_sweep_over_the_limit_on_submitted_jobs_is_fed_in_also_when_detached(project):
    launch = ["-g", "--app", project.app(WAITS), "hydra.launcher.qos=small"]
    said = project.refused(*launch, "hydra.launcher.timeout_min=100")
    assert "QOSMaxWallDurationPerJobLimit. Change hydra.launcher.timeout_min" in said
    assert "as the site's limit makes room" in project.run(*launch, "+n=range(6)", "--detach").err
    follower = project.start("logs", "-f")
    follower.shows("up", 2)
    follower.shows("QOSMaxSubmitJobPerUserLimit is reached")
    project.run("cancel", "--job=4")
    project.write("go", "")
    follower.ends(1)
    assert [job["attempts"] for job in project.jobs() if job["state"] == "completed"] == [1] * 5


@pytest.mark.long
def test_a_driver_leaves_jobs_alone_that_were_cancelled_and_resumed_while_it_slept(project):
    project.run("-g", "--app", project.app(WAITS), "hydra.launcher.qos=small", "+n=range(4)", "--detach")
    (feeder,) = drivers(project)
    wait_for(lambda: list(project.path.glob("outputs/*/*/.orchestrate/waiting.txt")))
    feeder.suspend()
    project.run("cancel")
    project.run("wait", code=1)
    project.run("resume", "hydra.launcher.qos=normal", "--detach")
    ids = [job["slurm_id"] for job in project.jobs()]
    feeder.resume()
    wait_for(lambda: feeder not in project.processes(), "the feeder to end")
    project.write("go", "")
    project.run("wait")
    assert all(ids)
    assert [job["slurm_id"] for job in project.jobs()] == ids


@pytest.mark.long
def test_a_dead_driver_is_missed_from_another_host_and_resume_submits_its_jobs(project):
    project.run("-g", "--app", project.app(WAITS), "hydra.launcher.qos=small", "+n=range(4)", "--detach")
    (driver,) = drivers(project)
    submitted = 2  # The QOS admits no more.
    wait_for(lambda: all(job["slurm_id"] for job in project.jobs()[:submitted]))
    driver.kill()

    def states_from_afar():
        said = on_another_host(project, "status", "--json").ends().out
        return [job["state"] for job in json.loads(said)["jobs"][submitted:]]

    assert set(states_from_afar()) == {"pending"}
    (heartbeat,) = project.path.glob("outputs/*/*/.orchestrate/heartbeats/*")
    os.utime(heartbeat, (time.time() - 61,) * 2)
    assert set(states_from_afar()) == {"cancelled"}
    resumed = on_another_host(project, "resume", "hydra.launcher.qos=normal")
    resumed.shows("submitted as Slurm job")
    project.write("go", "")
    resumed.ends()
    project.run("wait")
    assert [job["attempts"] for job in project.jobs()] == [1] * 4


@pytest.mark.long
def test_a_detached_sweep_goes_on_when_scancel_ends_jobs_that_had_not_begun(project):
    keys = ["hydra.launcher.qos=small", "hydra.launcher.array_parallelism=1"]
    held = "+hydra.launcher.additional_parameters.begin=now+3600"
    project.run("-g", "--app", project.app("pass"), *keys, held, "+n=range(4)", "--detach")
    first = wait_for(lambda: [job["slurm_id"] for job in project.jobs() if job["slurm_id"]])
    slurm("scancel", *first)
    wait_for(lambda: project.jobs()[len(first)]["slurm_id"], "the next job to be submitted", timeout=90)
    project.run("cancel")


@pytest.mark.long
def test_a_future_reservation_is_waited_for(project):
    slurm("scontrol", "create", "reservation=later", "start=now+1hour", "duration=10", "users=root", "nodes=node2")
    try:
        reserved = ["+hydra.launcher.additional_parameters.reservation=later", "hydra.launcher.timeout_min=5"]
        project.run("-g", "--app", project.app("pass"), *reserved, "--detach")
        assert project.jobs()[0]["state"] == "pending"
        project.run("cancel")
    finally:
        wait_for(lambda: not subprocess.run(["scontrol", "delete", "reservation=later"], check=False).returncode)


@pytest.mark.long
def test_a_wrapped_task_has_its_own_pythons_packages_and_may_outlive_its_peer(project, tmp_path):
    """The second environment reaches our packages through a link, so that the test need not install torch twice."""
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", other := tmp_path / "other"], check=True)
    (packages,) = other.glob("lib/*/site-packages")
    (tmp_path / "linked").symlink_to(ours := sysconfig.get_path("purelib"))
    (packages / "rest.pth").write_text(str(tmp_path / "linked"))
    (packages / "tqdm.py").write_text("WHERE = 'other'")
    project.write("helper.py", "")
    body = "import helper, tqdm\ntime.sleep(4 * rank)\nreturn [tqdm.WHERE, os.environ['WRAPPED'], sys.path]"
    wrapper = f"hydra.launcher.wrapper='env WRAPPED=yes PATH={other}/bin:$PATH'"
    for where in (["-g", "--nodes=2"], ["-l"]):
        project.run(*where, "--app", project.app(body), wrapper)
        where, wrapped, path = project.jobs()[0]["result"]
        assert (where, wrapped) == ("other", "yes")
        assert ours not in path


@pytest.mark.parametrize(
    "fault", ["os.kill(os.getppid(), 9)", *long("raise RuntimeError('uncorrectable ECC error encountered')")]
)
def test_a_bad_node_is_excluded_from_restarts_and_pending_jobs(project, fault):
    body = f"if os.environ['SLURMD_NODENAME'] == 'node1':\n    {fault}\nreturn os.environ['SLURMD_NODENAME']"
    keys = ["hydra.launcher.max_restarts=1", "hydra.launcher.array_parallelism=1"]
    said = project.run("-g", "--app", project.app(body), "+n=0,1", *keys).err
    assert said.count("node1 is excluded from the rest of this run") == 1
    assert [(job["result"], job["attempts"]) for job in project.jobs()] == [("node2", 2), ("node2", 1)]


@pytest.mark.long
def test_a_users_exception_excludes_nothing_and_neither_does_a_node_that_is_needed(project):
    app = project.app("assert cfg.lost\nif rank == 1:\n    os.kill(os.getppid(), 9)\ntime.sleep(600)")
    said = project.run("-g", "--nodes=2", "--app", app, "+lost=0,1", code=1).err
    assert project.jobs()[1]["failure"].items() >= {"rank": 1, "kind": "lost", "host": "node2"}.items()
    assert said.count("excluded") == 1
    assert "too few nodes would be left" in said


@pytest.mark.long
def test_the_only_node_that_a_job_may_use_is_not_excluded(project):
    app = project.app("if os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    os.kill(os.getppid(), 9)")
    keys = ["+hydra.launcher.additional_parameters.nodelist=node1", "hydra.launcher.max_restarts=1"]
    assert "node1 is not excluded" in project.run("-g", "--app", app, *keys, "hydra.launcher.warm_start=false").err


@pytest.mark.long
def test_a_file_system_that_stalls_ends_no_job_and_blames_no_rank(project, file_servers):
    body = """
        dist.init_process_group("gloo")
        while not (done := torch.tensor(int("go" in os.listdir())), dist.all_reduce(done))[0]:
            print("step")
            time.sleep(0.2)
    """
    app = project.app(body, "import torch, torch.distributed as dist")
    launch = project.start(
        "-g", "--nodes=2", "--app", app, "hydra.launcher.stall_kill_s=3", "hydra.launcher.stall_report_s=3"
    )
    launch.shows("[rank 1] step", 10)
    for hosts in (["node2"], ["node1", "node2"]):
        for host in hosts:
            file_servers[host].send_signal(signal.SIGSTOP)
        time.sleep(12)  # This is the stall itself, four times as long as the job may make no progress.
        launch.shows("the file system does not answer")
        for host in hosts:
            file_servers[host].send_signal(signal.SIGCONT)
        launch.shows("[rank 1] step", launch.out.count("[rank 1] step") + 10)
    project.write("go", "")
    launch.ends()
    assert project.jobs()[0]["attempts"] == 1


@pytest.mark.long
def test_each_trial_of_a_search_finds_its_linked_data_and_has_its_metrics_found(project):
    project.write("weights.bin", "2")
    body = "orchestrate.log(step=1, score=cfg.x * int(open(os.path.dirname(__file__) + '/weights.bin').read()))"
    search = ["--search", 3, "--maximize", "score", "+x=interval(0,1)", "hydra.launcher.array_parallelism=1"]
    said = project.run("-g", "--app", project.app(body, "import orchestrate"), *search).err
    assert "failed trial" not in said
    assert "The best score" in said
    assert [job["metrics"]["score"] / float(job["overrides"][0][3:]) for job in project.jobs()] == [2, 2, 2]
    assert not list((project.path / "outputs").rglob("weights.bin*"))


@pytest.mark.long
def test_the_folder_of_a_job_that_was_added_shows_as_soon_as_it_has_ended(project):
    project.run("-g", "--app", project.app("pass"), "+n=0,1")
    project.run("-g", "--into", "app", "+n=2")
    assert [os.path.isdir(job["dir"]) for job in project.jobs()] == [True] * 3
