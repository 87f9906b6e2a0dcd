"""What the probe, the guard and the reports make of NCCL's flight recorder. tests/nccl.py stands in for that."""

import contextlib
import json
import os
import threading
from collections import Counter
from dataclasses import asdict, replace
from types import SimpleNamespace

import pytest
import torch
from nccl import Recorder

from orchestrate.console import profiles
from orchestrate.job.guard import profiler
from orchestrate.job.guard.progress import Progress
from orchestrate.job.messages import Sample
from orchestrate.job.patches import torch_collectives
from orchestrate.job.supervisor import stall_report
from orchestrate.runs import files
from orchestrate.runs.records import Profile
from orchestrate.training import shards

WORLD = "the default group"


@pytest.fixture
def probe(monkeypatch):
    """Return what the probe of a rank of three finds, given its recorder."""
    world = SimpleNamespace(pg_names={WORLD: "0"}, pg_group_ranks={WORLD: {0: 0, 1: 1, 2: 2}})
    monkeypatch.setattr(torch_collectives, "_world", lambda: world)

    def ask(recorder):
        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_nccl_trace_json", recorder.dump, raising=False)
        monkeypatch.setattr(torch._C._distributed_c10d, "_dump_fr_trace_json", lambda **_: "{}")
        monkeypatch.setattr(torch_collectives, "_posted", Counter(), raising=False)
        for entry in recorder.entries:  # The program has called these, which the patches count.
            if (name := entry["profiling_name"][5:9]) in ("send", "recv"):
                torch_collectives._noting_peer(name, lambda *_: None)(WORLD, [], int(entry["profiling_name"][-1]), 0)
        answer = {"collectives": torch_collectives.counts(), "facts": torch_collectives.observe(0), "stack": []}
        answer |= {"position": [], "threads": [], "thread_ids": [], "socket_bytes": 0}
        return json.loads(json.dumps(answer, default=asdict))

    return ask


def diagnose(probe, *recorders):
    samples = [replace(files.decode(Sample, probe(each)["facts"]), joined=True) for each in recorders]
    return stall_report.diagnose(dict(enumerate(samples)), {})


def watching(probe, recorder):
    return SimpleNamespace(pid=os.getpid(), probe_cpu=0, ask=lambda *_: probe(recorder))


def ring(steps):
    ranks = [Recorder(rank) for rank in range(3)]
    for each in ranks * steps:
        each.batch(("send", (each.rank + 1) % 3), ("recv", (each.rank - 1) % 3)).finish().look()
    return ranks


def test_ranks_whose_batches_have_finished_do_not_wait(probe):
    found = diagnose(probe, *ring(2))
    assert not found.hopeless
    assert "wait" not in " ".join(found.lines)


def test_after_finished_batches_a_real_hang_gets_its_own_culprit(probe):
    ranks = ring(2)
    ranks[0].all_reduce()
    ranks[1].all_reduce()
    found = diagnose(probe, *ranks)
    assert found.culprit == 2
    assert "has not entered all_reduce #1" in found.lines[0]


@pytest.mark.parametrize("late", [0, 2])
@pytest.mark.parametrize("order", [1, -1])
def test_of_a_batchs_peers_the_one_that_has_not_come_is_blamed(probe, late, order):
    ranks = ring(1)
    ranks[1].batch(*[("send", 2), ("recv", 0)][::order])
    if late == 0:
        ranks[2].batch(("recv", 1)).finish().look()
    else:
        ranks[0].batch(("send", 1)).finish().look()
    assert diagnose(probe, *ranks).culprit == late


@pytest.mark.parametrize(("name", "value"), [("TORCH_NCCL_BLOCKING_WAIT", "1"), ("NCCL_BLOCKING_WAIT", "True")])
def test_without_a_watchdog_a_healthy_job_advances_and_a_hung_one_is_explained(probe, monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    ranks = [Recorder(rank, has_watchdog=False) for rank in range(3)]
    progress = Progress(watching(probe, ranks[0]), SimpleNamespace(using_files=contextlib.nullcontext), list, 1)
    for _ in range(4):
        for each in ranks:
            each.finish().all_reduce()
        report = progress.report()
        assert report.has_advanced
        assert not report.waited_s
    assert not diagnose(probe, *(each.finish() for each in ranks)).hopeless

    ranks[0].all_reduce()
    ranks[2].all_reduce()
    assert [progress.report().waited_s > 0 for _ in range(3)] == [False, True, True]
    found = diagnose(probe, *ranks)
    assert found.culprit == 1
    assert "has not entered all_reduce #5" in found.lines[0]


def profile_of(probe, monkeypatch, finishes_every):
    """Sample for 4 s, every 20 ms. The rank calls again as soon as its collective has finished."""
    recorder = Recorder().all_reduce()
    now = [0.0]
    monkeypatch.setattr(profiler, "time", SimpleNamespace(monotonic=lambda: now[0]))
    sampler = profiler.Profiler(watching(probe, recorder), [], 1, 4)
    for tick in range(1, 300):
        now[0] = tick * 0.02
        if tick % finishes_every == 0:
            recorder.finish().all_reduce()
        if tick % 5 == 0:
            recorder.look()
        if found := sampler.step():
            break
    return found


def test_the_watchdogs_lag_is_not_taken_for_communication(probe, monkeypatch):
    quick = profile_of(probe, monkeypatch, 1)
    held_up = profile_of(probe, monkeypatch, 50)
    assert quick.ranks == 0
    assert held_up.ranks > 0.7
    assert profiles.conclusion({0: held_up, 1: quick}, {}).startswith("rank 1 (?) holds the others back")
    for each in (quick, held_up):  # A long step that the GPU has queued looks like the second, on all ranks.
        assert "communication" not in profiles.conclusion({0: each, 1: each}, {})
    starved = Profile(1, 0.8, 0, 0.2, "", uses_nccl=True)
    assert "rank 3 (?) holds" in profiles.conclusion(dict(enumerate([quick] * 3 + [starved])), {})


@pytest.mark.parametrize("contexts", [[2], []])
def test_the_probe_touches_only_a_gpu_that_the_program_has_opened(probe, monkeypatch, contexts):
    chosen = []
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setattr(torch.cuda, "set_device", chosen.append)
    monkeypatch.setattr(torch._C, "_cuda_hasPrimaryContext", contexts.__contains__, raising=False)
    probe(Recorder())
    assert chosen == contexts


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_the_thread_of_a_background_save_takes_no_cuda_stream(tmp_path, monkeypatch):
    import torch.distributed.checkpoint as dcp

    taken = []
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda *_: taken.append("a stream of GPU 0"))
    (tmp_path / "shards").mkdir()
    thread = threading.Thread(target=shards.write, args=({"weight": torch.ones(3)}, tmp_path / "shards", None))
    thread.start()
    thread.join()
    assert not taken
    dcp.load(loaded := {"weight": torch.zeros(3)}, checkpoint_id=tmp_path / "shards", no_dist=True)
    assert loaded["weight"].tolist() == [1, 1, 1]
