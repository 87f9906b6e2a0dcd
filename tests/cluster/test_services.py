"""Services on Slurm: beside the ranks, on nodes of their own, packed and held."""

import os
import re
import shutil
from pathlib import Path

import pytest
from harness import ROOT, lab, log_of, slurm
from laptop import laptop_in
from service_jobs import SERVER, app, on_record, service

pytestmark = pytest.mark.cluster
WHERE = """
    for address in os.environ["SERVICES"].split():
        answer = ask(address)
        env = answer["env"]
        assert not {"RANK", "SLURM_PROCID", "SLURM_NTASKS", "MASTER_ADDR"} & env.keys()
        print("at", answer["node"], env["HOST"] == "127.0.0.1", env["CUDA_VISIBLE_DEVICES"], env.get("FROM_SETUP"))
    print("own", os.environ["CUDA_VISIBLE_DEVICES"])
"""
# A rank saves at SIGTERM, for which it takes a while, and needs its services until the end.
SAVES = """
    if os.environ["ORCHESTRATE_ATTEMPT"] == "0":
        stopped = []
        signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
        print("training")
        while not stopped:
            time.sleep(0.05)
        time.sleep(1.5)
    print("served by", *(ask(each)["env"]["ORCHESTRATE_ATTEMPT"] for each in os.environ["SERVICES"].split()))
"""


def preempt():
    slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "sleep 1")


@pytest.fixture
def usual_kill_wait():
    """Slurm's default. The test cluster's few seconds are too short to save a pretrained model on a slow disk."""
    config = Path(os.environ["SLURM_CONF"])
    before = config.read_text()
    config.write_text(re.sub(r"(?m)^KillWait=\d+", "KillWait=30", before))
    slurm("scontrol", "reconfigure")
    yield
    config.write_text(before)
    slurm("scontrol", "reconfigure")


def addresses_of(*names):
    return "+hydra.job.env_set.SERVICES='" + " ".join(f"${{service:{name}}}" for name in names) + "'"


def test_services_on_two_nodes_have_their_own_gpus_and_outlive_the_save_at_a_preemption(project):
    services = [*service(gpus=1), *service("far", f"{SERVER} daemon", nodes=1, gpus=2), addresses_of("web", "far")]
    given = ["-n2", "hydra.launcher.gpus_per_node=2", "hydra.launcher.setup=['export FROM_SETUP=yes']"]
    launch = project.start("-g", *app(project, WHERE + SAVES, "import signal"), *services, *given)
    launch.shows("training", 2)
    preempt()
    launch.ends()
    for line in ("at node1 False 2 yes", "at node2 False 0,1 yes", "own 0,1"):
        assert launch.out.count(f"[rank 1] {line}\n") == 2
    assert launch.out.count("served by 0 0") == 2
    assert launch.out.count("served by 1 1") == 2
    assert launch.out.count("[far] asked to end") == 2


@pytest.mark.long
@pytest.mark.parametrize("where", ["--nodes=2", "hydra.launcher.pack=2"])
def test_a_service_on_the_first_node_outlives_the_save_at_a_preemption(project, where):
    launch = project.start("-g", where, *app(project, SAVES, "import signal"), *service(), addresses_of("web"))
    ranks = 2 if where == "--nodes=2" else 1
    launch.shows("training", ranks)
    preempt()
    launch.ends()
    assert re.findall(r"served by (\d)", launch.out) == ["0"] * ranks + ["1"] * ranks


@pytest.mark.long
@pytest.mark.timeout(900)
def test_fifty_packed_jobs_each_reach_only_their_own_server(project):
    body = """
        for _ in range(20):
            assert ask(cfg.url)["argv"] == [f"job{cfg.n}"]
            time.sleep(0.05)
    """
    web = service(command=f"{SERVER} job${{n}}")
    project.start("-g", "hydra.launcher.pack=8", *app(project, body), *web, "+n=range(50)").ends(timeout=800)
    assert [(job["state"], job["attempts"]) for job in project.jobs()] == [("completed", 1)] * 50


@pytest.mark.long
def test_packed_jobs_and_their_services_share_no_gpu(project):
    body = """
        open(f"up{cfg.n}", "w").close()
        while not {"up0", "up1"} <= set(os.listdir()):
            time.sleep(0.1)
        return [os.environ["CUDA_VISIBLE_DEVICES"], ask(cfg.url)["env"]["CUDA_VISIBLE_DEVICES"]]
    """
    packed = ["hydra.launcher.pack=2", "hydra.launcher.gpus_per_node=1", "+n=0,1"]
    project.run("-g", *packed, *app(project, body), *service(gpus=1))
    assert sorted(job["result"] for job in project.jobs()) == [["0", "1"], ["2", "3"]]


@pytest.mark.long
@pytest.mark.parametrize(("nodes", "place"), [(0, "node1 True 1"), (1, "node2 False 0")])
def test_a_service_runs_in_a_held_allocation(project, nodes, place):
    project.run("hold", "--name=mine", "--nodes=2", "hydra.launcher.gpus_per_node=2")
    try:
        web = [*service(gpus=1, nodes=nodes), addresses_of("web"), "hydra.launcher.gpus_per_node=1"]
        done = project.run("-g", "--in=mine", *app(project, WHERE), *web)
    finally:
        project.run("cancel", "mine")
    assert f"at {place}" in done.out
    assert "own 0\n" in done.out


@pytest.mark.long
def test_a_service_whose_node_dies_is_blamed(project):
    body = "print('training')\nwhile True:\n    ask(cfg.url)\n    time.sleep(0.05)"
    launch = project.start("-g", *app(project, body), *service(nodes=1))
    launch.shows("training")
    lab("crash", "node2")
    try:
        launch.ends(1)
    finally:
        lab("revive", "node2")
    failure = project.jobs()[0]["failure"]
    assert (failure["kind"], failure["host"]) == ("service", "node2")
    assert "service web (node2) was lost" in failure["message"]


@pytest.mark.long
def test_a_server_that_ignores_host_is_not_ready_for_other_nodes(project):
    web = service(command=f"{SERVER} loopback", nodes=1, ready_timeout_s=3)
    assert "It listens on 127.0.0.1:" in project.run("-g", *app(project, "pass"), *web, code=1).err


@pytest.mark.long
def test_a_service_runs_from_a_laptop(project, tmp_path):
    with laptop_in(tmp_path) as laptop:
        laptop.git("init", "-q")
        arguments = [*app(laptop, "print('got', ask(cfg.url)['node'])"), *service(nodes=1)]
        done = laptop.run("-g", "--on", f"box:{project.path}", *arguments)
        assert "[rank 0] got node2" in done.out
        assert "[web] loading" in done.out
        assert "[web] loading" in laptop.run("logs", "--service", "web").out


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize("where", ["--nodes=2", "hydra.launcher.services.redis.nodes=1"])
def test_the_actors_example_learns_across_a_preemption(project, where):
    shutil.copytree(ROOT / "examples", project.path / "examples")
    launch = project.start("-g", where, "--app", "examples/actors/learner.py", "updates=100")
    launch.shows("update 20:", timeout=200)
    preempt()
    launch.ends(timeout=600)
    job = project.jobs()[0]
    assert re.findall(r"update (\d+):", launch.out) == [str(update) for update in range(10, 101, 10)]
    assert job["attempts"] == 2
    assert job["result"] > 80
    assert on_record(job)["redis"]["address"] in log_of(job, "service-actors.out")


@pytest.mark.long
@pytest.mark.timeout(1500)
def test_the_grpo_example_preempted_ends_with_the_rewards_of_an_unbroken_run(project, usual_kill_wait):
    shutil.copytree(ROOT / "examples", project.path / "examples")
    example = ["--app", "examples/grpo/train.py", "steps=10"]
    project.start("-l", "-n2", "--name=unbroken", *example, env={"OMP_NUM_THREADS": "1"}).ends(timeout=500)
    launch = project.start("-g", "--nodes=2", *example, env={"HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"})
    launch.shows("'loss'", 3, timeout=400)
    preempt()
    launch.ends(timeout=600)
    preempted = project.jobs()[0]
    assert preempted["attempts"] == 2
    assert launch.out.count("[rank 0] {'loss'") == 10
    assert preempted["result"] == project.jobs("unbroken")[0]["result"]
