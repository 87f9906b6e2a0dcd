"""No rank asks for a name before it exists, which would hide from its node what another node then writes."""

import pytest

pytestmark = pytest.mark.cluster
SCRIPT = """
    import torch, orchestrate
    from torch.distributed.fsdp import fully_shard
    me = orchestrate.init()
    for folder, model in [(None, torch.nn.Linear(2, 2)), ("deep/er", fully_shard(torch.nn.Linear(2, 2)))]:
        checkpoints = orchestrate.Checkpoints(folder, model=model)
        assert checkpoints.load() == 0
        checkpoints.save(1)
        assert checkpoints.load() == 1
        checkpoints.save(2, score=1)
        print("loaded", checkpoints.load(f"{folder or me.job_dir / 'checkpoints'}/best.pt"))
"""


def test_every_node_sees_the_first_checkpoints_of_a_new_job(project):
    done = project.run("-g", "--nodes=2", "-n1", "--script", project.write("saves.py", SCRIPT))
    assert done.out.count("loaded 2") == 4
