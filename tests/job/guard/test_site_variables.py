"""The variables that a rank gets where a site or a launcher's own process could mislead it."""

import os
import socket
from dataclasses import replace

import pretend
import pytest

from orchestrate.job.guard import rank_environment
from orchestrate.runs.records import Attempt, Size
from orchestrate.util.system import ProcessId

OWN_GROUP = """
    import datetime, os, subprocess, sys
    role, port = sys.argv[1:]
    if role == "child":
        import torch.distributed as dist
        dist.init_process_group("gloo", timeout=datetime.timedelta(seconds=60))
        dist.barrier()
        print("met")
    elif role == "wrapper":
        subprocess.run([sys.executable, __file__, "child", port], check=True)
    elif os.environ["RANK"] == "0":
        env = os.environ | {"MASTER_PORT": port}
        children = [subprocess.Popen([sys.executable, __file__, "child", port], env=env | {"RANK": r}) for r in "01"]
        sys.exit(max([child.wait() for child in children]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("role", ["parent", pytest.param("wrapper", marks=pytest.mark.long)])
def test_children_meet_in_a_group_of_their_own_or_in_the_jobs(project, role):
    with socket.socket() as held:
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        done = project.run("-l", "-n2", "--script", project.write("s.py", OWN_GROUP), "--", role, held.getsockname()[1])
    assert done.out.count("met") == 2


@pytest.mark.parametrize("words", ["DistStoreError: Timed out waiting", "gloo: Connection closed by peer"])
def test_a_failure_in_a_group_of_a_ranks_children_is_that_ranks(project, words):
    script = f"import os, sys, time\nif os.environ['RANK'] == '0':\n    time.sleep(1)\n    sys.exit({words!r})"
    project.run("-l", "-n2", "--script", project.write("s.py", script), code=1)
    assert project.jobs()[0]["failure"]["rank"] == 0


@pytest.mark.long
def test_the_service_of_a_launcher_that_has_logged_in_to_wandb_reaches_no_job(project):
    script = project.write("s.py", "import os\nassert 'WANDB_SERVICE' not in os.environ")
    project.run("-l", "--script", script, env={"WANDB_SERVICE": "3-1-unix-/gone"})


def test_a_task_that_slurm_has_bound_to_several_gpus_has_them_all():
    job = replace(pretend.job(0), size=Size(1, 2, 4))
    inherited = {"CUDA_VISIBLE_DEVICES": "2,3", "SLURM_GPU_BIND": "per_task:2"}
    env = rank_environment.for_rank(inherited, job, Attempt(0, "1", "", ProcessId.own(), 2, "", 0), rank=1)
    assert env["ORCHESTRATE_GPUS"] == "2,3"


def test_tritons_cache_is_never_a_folder_that_others_could_write(tmp_path):
    name = f"orchestrate-triton-{os.getuid()}"
    parents = [tmp_path / each for each in ("open", "linked", "missing", "good")]
    (parents[0] / name).mkdir(parents=True)
    (parents[0] / name).chmod(0o777)
    parents[1].mkdir()
    (parents[1] / name).symlink_to(tmp_path)
    assert rank_environment.triton_cache({}, "/job", parents) == {"TRITON_CACHE_DIR": "/job/triton"}
    parents[3].mkdir()
    assert rank_environment.triton_cache({}, "/job", parents) == {"TRITON_CACHE_DIR": str(parents[3] / name)}
    assert rank_environment.triton_cache({"TRITON_HOME": "/mine"}, "/job", parents) == {}
