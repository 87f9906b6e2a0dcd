"""A sharded checkpoint (format 2) that a release has really written loads today."""

import pytest
import torch
from harness import checkout

import orchestrate

pytestmark = pytest.mark.slow
RELEASES = ["cef3a73", "6a3dd21"]
ON_TWO_RANKS = ["-l", "-n2", "--app", "sharded.py", "+kind=fsdp", "hydra.launcher.snapshot=false"]


def write_with(project, release):
    """Have that release take two steps under FSDP2, and return the digests of its weights and Adam's moments."""
    project.copy("sharded.py")
    project.python(release / "launch.py", *ON_TWO_RANKS, "+steps=2")
    assert torch.load(project.path / "saved/step-000000002.pt")["format"] == 2
    return project.jobs()[0]["result"]["ended"]


@pytest.mark.parametrize("commit", RELEASES)
def test_it_loads_into_a_whole_model(project, tmp_path_factory, commit):
    written = write_with(project, checkout(commit, tmp_path_factory.mktemp("release")))
    model = torch.nn.Sequential(torch.nn.Linear(7, 600), torch.nn.ReLU(), torch.nn.Linear(600, 5))
    optimizer = torch.optim.Adam(model.parameters())
    assert orchestrate.Checkpoints(project.path / "saved", model=model, optimizer=optimizer).load() == 2
    tensors = [*model.parameters(), *(state["exp_avg"] for state in optimizer.state.values())]
    assert [each.detach().double().flatten().cumsum(0).sum().item() for each in tensors] == written


@pytest.mark.long
@pytest.mark.parametrize("commit", RELEASES)
def test_a_sharded_job_resumes_from_it(project, tmp_path_factory, commit):
    written = write_with(project, checkout(commit, tmp_path_factory.mktemp("release")))
    project.run(*ON_TWO_RANKS, "+steps=1")
    result = project.jobs()[0]["result"]
    assert result["start"] == 2
    assert result["loaded"] == written
