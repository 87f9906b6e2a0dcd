"""Options of real sbatch scripts, networks and controllers that are not as the defaults expect."""

import os
import shutil
import stat
import sys

import pytest
from harness import lab, slurm

pytestmark = pytest.mark.cluster
EXTRA = "+hydra.launcher.additional_parameters"


def printing(project, *names):
    return project.write("s.py", f"import os\nprint(*(os.environ.get(name) for name in {names}))")


@pytest.mark.parametrize(
    "option",
    [f"{EXTRA}.gpu-bind=none", pytest.param("hydra.launcher.srun_args=['--gpu-bind=none']", marks=pytest.mark.long)],
)
def test_without_gpu_binding_each_rank_has_a_gpu_of_its_own_node(project, option):
    other = slurm("sbatch", "--parsable", "-w", "node2", "--gres=gpu:1", "-o", "/dev/null", "--wrap", "sleep 600")
    keys = [option, "hydra.launcher.gpus_per_task=1", "hydra.launcher.gpu_visibility=own"]
    done = project.run("-g", "--nodes=2", "-n2", "--script", printing(project, "CUDA_VISIBLE_DEVICES"), *keys)
    slurm("scancel", other)
    assert sorted(done.out.splitlines()) == ["[rank 0] 0", "[rank 1] 1", "[rank 2] 1", "[rank 3] 2"]


@pytest.mark.parametrize("option", ["output=logs/job.out", "error=logs/%x-%j.err", "output=logs/%j/out"])
def test_a_log_in_a_missing_folder_is_named(project, option):
    launch = ["-g", "--script", printing(project), f"{EXTRA}.{option}"]
    if slurm("sbatch", "--version").split()[1] >= "23.02":
        project.run(*launch)
    else:
        assert f"in the folder {project.path}/logs" in project.refused(*launch)


def test_a_failing_setup_line_is_found_in_the_users_own_log(project):
    keys = [f"{EXTRA}.error=%x-%j.err", "hydra.launcher.setup=['no-such-module load']"]
    assert "a setup line failed" in project.run("-g", "--script", printing(project), *keys, code=1).err


@pytest.mark.parametrize(
    ("choice", "address"),
    [
        ("eth0", ".11"),
        ("HOST.unreachable", ".11"),  # No node resolves that name, so each takes the address at which it reached srun.
        pytest.param("HOST-mapped", "node1-mapped", marks=pytest.mark.long),
    ],
)
def test_the_address_of_the_first_node_can_be_chosen_and_a_useless_one_is_replaced(project, choice, address):
    script = printing(project, "MASTER_ADDR")
    done = project.run("-g", "--nodes=2", "--script", script, f"hydra.launcher.master_addr={choice}")
    assert done.out.count(f"{address}\n") == 2


def test_a_task_has_no_more_threads_than_cores_and_keeps_tritons_cache_on_its_node(project):
    script = printing(project, "OMP_NUM_THREADS", "TRITON_CACHE_DIR")
    bound = f"hydra.launcher.wrapper='taskset -c {min(os.sched_getaffinity(0))}'"
    python = f"hydra.launcher.python={sys.executable}"
    done = project.run("-g", "--script", script, f"{EXTRA}.exclusive=true", bound, python)
    threads, cache = done.out.split()[2:]
    assert threads == "1"
    assert cache == f"/var/tmp/orchestrate-triton-{os.getuid()}"
    assert stat.S_IMODE(os.stat(cache).st_mode) == 0o700


def with_sbatch(project, complaint, first, last):
    """Put an sbatch on the path whose real submissions fail with these words, from call `first` to call `last`."""
    script = f"""
        #!/bin/bash
        [[ $1 == --* ]] || call=$(echo >>{project.path}/calls; wc -l <{project.path}/calls)
        if (( call >= {first} && call <= {last} )); then
            printf 'sbatch: error: {complaint}\\n' >&2
            exit 1
        fi
        exec {shutil.which("sbatch")} "$@"
    """
    (project.path / project.write("bin/sbatch", script)).chmod(0o755)
    return {"PATH": f"{project.path}/bin:{os.environ['PATH']}"}


def test_a_controller_that_restarts_in_mid_submission_costs_no_job(project):
    env = with_sbatch(project, "Batch job submission failed: Zero Bytes were transmitted or received", 2, 2)
    done = project.run("-g", "--script", printing(project), "+n=range(5)", env=env)
    assert "for Slurm's controller" in done.err


def test_a_sites_own_refusal_fails_the_jobs_that_wait_to_be_submitted(project):
    words = r"Your budget request timed out, contact support\nsbatch: error: Batch job submission failed: Unspecified"
    launch = ["-g", "--script", printing(project), "+n=range(3)", "hydra.launcher.qos=small"]
    done = project.run(*launch, env=with_sbatch(project, words, 2, 99), code=1)
    assert "contact support" in done.err
    assert {job["state"] for job in project.jobs()} == {"failed"}


@pytest.mark.long
def test_a_stage_outlasts_a_controller_that_is_down_when_its_time_comes(project):
    waits = project.write("waits.py", "import os, time\nwhile 'go' not in os.listdir():\n    time.sleep(0.1)")
    project.run("-l", "--name=first", "--script", waits, "--detach")
    stage = project.start("-g", "--name=second", "--after=first", "--script", printing(project))
    stage.shows("first")
    slurm("scontrol", "shutdown", "slurmctld")
    try:
        project.write("go", "")
        stage.shows("for Slurm's controller")
    finally:
        lab("revive", "head")
    stage.ends()
