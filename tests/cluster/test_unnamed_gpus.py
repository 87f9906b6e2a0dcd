import sys

import pytest

pytestmark = pytest.mark.cluster


def test_a_job_whose_gpus_slurm_does_not_name_fails_and_excludes_no_node(project):
    """The wrapper takes the list away from each task, as Flags=no_gpu_env does."""
    unset = "env -u CUDA_VISIBLE_DEVICES -u ROCR_VISIBLE_DEVICES -u GPU_DEVICE_ORDINAL"
    keys = ["gpus_per_node=2", "mem_gb=1", f"python={sys.executable}", "wrapper='${wrapper}'"]
    launch = ["-g", "-n2", "--script", project.write("s.py", "print('training')"), f"+wrapper=env,'{unset}'"]
    done = project.run(*launch, *(f"hydra.launcher.{key}" for key in keys), code=1)
    named, unnamed = project.jobs()
    assert len({gpu["id"] for gpu in named["usage"]["gpus"]}) == 2
    assert named["usage"]["asked"]["mem_gb"] == 1
    assert "has not said which" in unnamed["failure"]["message"]
    assert done.out.count("training") == 2
    assert "excluded" not in done.err
