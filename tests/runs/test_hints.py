"""A wrong hint is worse than none, and a node is blamed only on evidence about that node."""

import re

import pytest
import yaml
from harness import ROOT

from orchestrate.runs import hints
from orchestrate.runs.records import Exit, Outcome, Placement
from orchestrate.runs.verdicts import RankEnd, judge

REPORTS = yaml.safe_load((ROOT / "tests/fixtures/public-errors.yaml").read_text())
WORDS = {
    "old driver": "newer driver",
    "built for other GPUs": "not built for this GPU",
    "kernel too large": "num_stages",
    "broken GPU": "has failed, not the program",
    "no fabric manager": "Fabric Manager",
    "CUDA's set-up": "CUDA could not start",
    "gloo's address": "127.0.1.1",
    "gloo's interface name": "must name an interface",
    "NCCL's network": "NCCL_DEBUG=WARN",
    "small /dev/shm": "/dev/shm is full",
    "open files": "ulimit",
    "full disk": "The disk is full",
    "GPU memory": "The GPU's memory ran out",
    "main memory": "mem_gb",
    "bad index": "index out of range",
    "kernel's bug": "out of bounds",
    "two ranks on a GPU": "Two ranks use one GPU",
    "exclusive mode": "admits one process",
    "no such GPU": "names a GPU that this rank",
    "number of ranks": "this number of ranks",
}
OF_THE_NODE = {"broken GPU", "no fabric manager"}


def judged(text, is_raised):
    """Return the hint, and whether the node is blamed, for a rank that raised the text or printed it and exited."""
    outcome = Outcome(1, text) if is_raised else None
    end = RankEnd(0, Placement("node1", ["0"], 1), outcome, Exit(1, 1, last_words="" if is_raised else text))
    verdict = judge([end], None)
    hint = [line for line in verdict.detail.splitlines() if not line.startswith((" ", "Its last lines"))]
    return "".join(hint), verdict.blames_host


def misjudged(text, cause, has_hint):
    for hint, blames_host in (judged(text, True), judged(text, False)):
        is_right = WORDS[cause] in hint if has_hint else not hint
        if not is_right or blames_host != (cause in OF_THE_NODE):
            return f"{text!r} is due to: {cause}. It got {hint!r}, with blames_host={blames_host}"
    return None


def test_errors_from_public_reports_get_their_true_cause_or_no_hint():
    assert len(REPORTS) >= 50
    assert [found for r in REPORTS if (found := misjudged(r["text"], r["cause"], r.get("hint", True)))] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("KeyError: 'Xid'", None),
        ("ValueError: column Xid has 79 empty rows", None),
        ("NVRM: Xid (PCI:0000:3b:00): 31, pid=7, MMU Fault", None),  # A program's bad pointer causes this one.
        ("RuntimeError: CUDA error: hardware stack error", None),  # A kernel has overflowed its stack.
        ("AssertionError: the caption is 'a suitcase has fallen off the bus'", None),
        ("FileNotFoundError: [Errno 2] No such file or directory: '/dev/shm/imagenet/train'", None),
        ("RuntimeError: unable to mmap 64 bytes from file </torch_1_2_3>: Cannot allocate memory (12)", None),
        ("node1:7:7 [0] NCCL INFO NET/IB : No device found.\nusage: train.py [-h]", None),
        ("ValueError: output tensor size must be equal to world_size times input tensor size", None),
        ("AssertionError: world_size is not in the config", None),
        ("ValueError: the product (2) does not match the world size (4).", "number of ranks"),
        ("assert batch_size % world_size == 0", "number of ranks"),
        ("OSError: [Errno 28] No space left on device: '/dev/shm/cache'", "small /dev/shm"),
        ("OSError: [Errno 122] Disk quota exceeded", "full disk"),
        ("torch.OutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB", "GPU memory"),
        ("ncclUnhandledCudaError: Call to CUDA function failed.\nCuda failure 2 'out of memory'", "GPU memory"),
        ("RuntimeError: CUDA driver initialization failed, you might not have a CUDA gpu.", "CUDA's set-up"),
        ("RuntimeError: this rank was given GPU 0, but CUDA cannot use it: No CUDA GPUs", "CUDA's set-up"),
        ("RuntimeError: Gloo connectFullMesh failed with [pair.cc:144] no error", "gloo's address"),
    ],
)
def test_a_word_alone_is_no_evidence(text, cause):
    assert misjudged(text, cause, has_hint=cause is not None) is None


def test_init_passes_on_that_the_driver_is_too_old_and_blames_no_node(monkeypatch):
    import torch

    from orchestrate.training import group

    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.cuda, "init", init)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    monkeypatch.setenv("ORCHESTRATE_GPUS", "0")
    with pytest.raises(RuntimeError) as raised:
        group.init()
    assert misjudged(f"RuntimeError: {raised.value}", "old driver", has_hint=True) is None


def test_both_of_nccls_wordings_for_two_ranks_on_one_gpu():
    for text in ("Duplicate GPU detected", "Multiple Ranks are using the same GPU/Partition"):
        assert "Two ranks use one GPU" in judged(f"ncclInvalidUsage\nLast error:\n{text}", is_raised=True)[0]


@pytest.mark.parametrize(
    ("text", "fix"),
    [
        ("You set `devices=4` and `num_nodes=1` in Lightning, but the product (4 * 1) does not match", "with -n 4."),
        ("You set `devices=8` and `num_nodes=2` in Lightning, but the product (8 * 2) does not", "-n 8 --nodes 2."),
        ("You requested gpu: [0, 1, 2]\n But your machine only has: [0]", "include GPU 2"),
        ("Mesh should not be bigger than default world size 1, but found 4 ranks!", "with -n 4"),
    ],
)
def test_a_fix_has_the_number_of_ranks_that_the_error_names(text, fix):
    assert fix in judged(f"ValueError: {text}", is_raised=True)[0]


@pytest.mark.long
def test_the_fixes_for_lightnings_own_errors_work(project):
    body = """
        import argparse, lightning, torch
        from lightning.pytorch.demos.boring_classes import BoringModel
        torch.save({"options": argparse.Namespace()}, f"{rank}.pt")
        torch.load(f"{rank}.pt")
        lightning.Trainer(devices=2, strategy="ddp", accelerator="cpu", max_steps=1).fit(BoringModel())
    """
    said = project.run("-l", "-n1", "--app", project.app(body), code=1).err
    assert "x1b" not in said + project.run("status").out
    said = project.run("resume", re.search(r"\+hydra\.job\.env_set\.\w+=1", said)[0], code=1).err
    project.run("resume", *re.search(r"`resume` with (-n \d+)", said)[1].split())


def test_the_rank_that_gloo_aborts_at_a_mismatch_is_not_called_the_cause():
    said = "[enforce fail at gloo/transport/tcp/pair.cc:456] op.preamble.length <= op.nbytes. 676 vs 4."
    assert "may be another's" in hints.fix_for(said, "all")
