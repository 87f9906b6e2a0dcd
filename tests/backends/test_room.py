import math
from dataclasses import replace

import pretend
import pytest

from orchestrate.backends.slurm import options, stops
from orchestrate.backends.slurm.packing import room
from orchestrate.backends.slurm.packing.allocation import PackedAllocation, Slot
from orchestrate.runs.records import Size, Stop
from orchestrate.util.errors import Refused


def job(ranks=1, gpus=0, nodes=1, **settings):
    return replace(pretend.job(0, **settings), size=Size(nodes, ranks, gpus), typed=list(settings))


@pytest.mark.parametrize(
    ("one", "asked"),
    [
        (job(2, 2, pack=3, mem_gb=5), {"ntasks_per_node": 6, "gpus_per_node": 6, "mem": "15GB", "time": 60}),
        (job(1, 1, jobs_per_gpu=3, mem_per_gpu="8G"), {"ntasks_per_node": 3, "gpus_per_node": 1, "mem_per_gpu": "24G"}),
        (job(1, 1, pack=5, jobs_per_gpu=2, timeout_min=60), {"gpus_per_node": 3, "time": 120}),
        (
            job(2, 2, pack=4, jobs_per_gpu=2, gres="gpu:2080:2,scratch:10G,nic"),
            {"gres": "gpu:2080:4,scratch:40G,nic:4"},
        ),
        (job(1, 1, pack=2, gres="gpu:a100", pack_timeout_min=9), {"gres": "gpu:a100:2", "time": 9}),
    ],
)
def test_an_allocation_asks_for_what_its_jobs_need_together(one, asked):
    assert asked.items() <= options.parameters(room.allocation_for(one), None).items()


@pytest.mark.parametrize(
    ("one", "words"),
    [
        (job(nodes=2, pack=2), "needs 2 nodes"),
        (job(1, 1, nodes=2, jobs_per_gpu=2), "Leave out hydra.launcher.jobs_per_gpu"),
        (job(pack=2, srun_args=["--container-image=x"]), "srun_args"),
        (job(pack=2, timeout_min=30, pack_timeout_min=30), "could never begin"),
        (job(pack=2, additional_parameters={"gres": "nic,gpu:2"}), "additional_parameters.gres would get GPUs"),
        (job(pack=2, additional_parameters={"gpus-per-node": 2}), "none for its jobs"),
    ],
)
def test_what_cannot_be_packed_is_refused(one, words):
    with pytest.raises(Refused, match=words):
        room.require_packable(one, {})


def test_a_sites_variable_for_gpus_is_refused_only_where_the_jobs_do_not_say_how_many_they_need():
    site = {"SBATCH_GPUS_PER_NODE": "2", "SBATCH_PARTITION": "gpus"}
    with pytest.raises(Refused, match=r"^SBATCH_GPUS_PER_NODE would"):
        room.require_packable(job(pack=2), site)
    room.require_packable(job(1, 1, pack=2), site)
    room.require_packable(job(pack=2, gpus_per_node=0), site)


@pytest.mark.parametrize("retries", [0, 1])
def test_a_job_that_runs_into_the_end_of_a_whole_allocation_has_its_retries(tmp_path, monkeypatch, retries):
    monkeypatch.setattr(stops, "describe", lambda _: ({}, 0))
    run = pretend.new_run(tmp_path)
    (one,) = pretend.submit(run, job(pack=2, max_num_timeout=retries))
    slot = Slot("1", [], True, math.inf, math.inf, allocation_warned_at=0, allocation_s=60, time_limit=None)
    assert PackedAllocation(run, one, slot).classify_stop(Stop.TIMEOUT, has_saved=False) == (
        Stop.TIMEOUT,
        bool(retries),
    )


def test_a_dry_run_shows_the_allocations(project):
    keys = [f"hydra.launcher.{key}" for key in ("pack=4", "array_parallelism=16", "gpus_per_node=${gpus}")]
    said = project.run("-g", "--dry-run", "--app", project.app("pass"), "+gpus=1,0", "+n=range(9)", *keys).out
    assert said.count("2 allocation(s) for 9 job(s)") == said.count("--ntasks-per-node=4") == 2
    assert "4 task(s) and 4 GPU(s), for 60 min" in said
    assert "4 task(s) and 0 GPU(s)" in said


@pytest.mark.parametrize(("limit", "minutes"), [("timeout_min: 60", 120), ("", 60)])
def test_a_limit_in_a_yaml_file_is_the_jobs_own_even_if_it_equals_the_default(project, limit, minutes):
    project.write("mine/site/packed.yaml", f"pack: 2\n{limit}")
    launch = ["-g", "--dry-run", "-cd", "mine", "site=packed", "seed=0,1"]
    assert f"for {minutes} min" in project.run(*launch).out
