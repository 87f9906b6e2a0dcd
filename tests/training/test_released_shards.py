"""A sharded checkpoint (format 2) that a release has really written loads today."""

import pytest
import torch
from harness import PROGRAMS, checkout

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("commit", ["cef3a73", "6a3dd21"])
def test_it_loads_sharded_and_whole(job, tmp_path_factory, commit):
    """The program returns digests of its weights and of Adam's moments."""
    release = checkout(commit, tmp_path_factory.mktemp("release"))
    training = job("script", file=str(PROGRAMS / "sharded.py"))
    written = training.attempt(release=str(release), frameworks=False, ranks=2, config={"kind": "fsdp", "steps": 2})
    assert written["error"] is None
    content = torch.load(training.folder / "saved/step-000000002.pt")
    assert content["format"] == 2
    assert "ranks" not in content  # Today's have that.
    for kind, ranks in (("fsdp", 2), ("whole", 1)):
        loaded = training.attempt(ranks=ranks, config={"kind": kind, "steps": 0})
        assert loaded["error"] is None
        assert loaded["result"]["start"] == 2
        assert loaded["result"]["loaded"] == written["result"]["ended"]
