import dataclasses
import signal
import types

import pretend
import pytest

from orchestrate.backends.slurm import nodes, scheduler, stops
from orchestrate.backends.slurm.packing.pool_queue import PoolQueue
from orchestrate.backends.slurm.pool import Pool
from orchestrate.runs import files, status
from orchestrate.runs.records import State, Stop, Verdict


@pytest.fixture
def pool(tmp_path, monkeypatch):
    monkeypatch.setattr(stops, "describe", lambda _: ({}, None))
    monkeypatch.setattr(nodes, "lost_in", lambda _: None)
    made = Pool(pretend.new_run(tmp_path), "pool")
    made.add(pretend.submit(made.run, dataclasses.replace(pretend.job(0, backend="slurm", pack=1), pool="pool")))
    return made


def begin_in(pool, allocation):
    folder = pretend.begin(pool.run, pool.example())
    files.write(folder.record, dataclasses.replace(folder.read(), handle=allocation))
    return folder


def test_a_job_that_is_lost_with_its_allocation_every_time_is_given_up(pool):
    starts = []

    def fork(*_):
        starts.append(begin_in(pool, "7"))
        return len(starts)

    table = types.SimpleNamespace(fork=fork, reap=dict)
    for _ in range(15):  # Slurm requeues the allocation each time.
        PoolQueue(Pool(pool.run, "pool"), "7", 1, table, pretend.ScriptedClock()).step(set())
    assert len(starts) == 10
    assert "10 times in a row" in status.read_all(pool.run)[0].verdict.failure.message


@pytest.mark.parametrize(("end", "is_withdrawn"), [("completed", True), ("saved", False), ("killed", False)])
def test_an_allocation_at_its_limit_stays_requeued_unless_its_jobs_have_ended(pool, monkeypatch, end, is_withdrawn):
    calls = []
    ended = {}
    monkeypatch.setattr(stops, "requeue", lambda id: calls.append(("requeue", id)))
    monkeypatch.setattr(scheduler, "cancel", lambda ids, _: calls.append(("cancel", *ids)))
    table = types.SimpleNamespace(fork=lambda *_: 1, reap=lambda: ended, send=print, end_descendants=lambda spare: None)
    queue = PoolQueue(pool, "7", 1, table, pretend.ScriptedClock())
    queue.step(set())
    folder = begin_in(pool, "7")
    monkeypatch.setattr(stops, "describe", lambda _: ({"Reason": "TimeLimit"}, 0))
    queue.step({signal.SIGTERM})
    verdicts = {"completed": Verdict(State.COMPLETED), "saved": Verdict(State.STOPPED, stop=Stop.EVICT, again=True)}
    if end in verdicts:
        files.write(folder.verdict_record, verdicts[end])
    ended[1] = 0 if end in verdicts else -signal.SIGKILL
    queue.step(set())
    queue.leave()
    assert queue.is_over
    assert calls == [("requeue", "7"), *[("cancel", "7")] * is_withdrawn]
