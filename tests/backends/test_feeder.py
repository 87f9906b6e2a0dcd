import dataclasses
from pathlib import Path

import pretend
import pytest

from orchestrate.backends.slurm import arrays, feeder, scheduler
from orchestrate.runs import ledger, status
from orchestrate.runs.records import State, Verdict
from orchestrate.util.system import ProcessId


def test_packed_jobs_and_others_that_wait_together_do_not_hold_each_other_up(tmp_path, monkeypatch):
    run, taken = pretend.new_run(tmp_path), []
    jobs = [pretend.job(number, backend="slurm", array_parallelism=2) for number in range(6)]
    pretend.submit(
        run, *(dataclasses.replace(j, owner=ProcessId.own(), pool="p" if j.number % 2 else None) for j in jobs)
    )

    def complete(some):
        taken.append([job.number for job in some])
        for job in some:
            ledger.end_own(run, job, Verdict(State.COMPLETED))
        return some

    monkeypatch.setattr(scheduler, "max_array_size", lambda _: 1001)
    monkeypatch.setattr(arrays, "submit_one", lambda _, __, some: complete(some))
    monkeypatch.setattr(feeder.packing, "submit", lambda _, some, *__: complete(some))
    monkeypatch.setattr(feeder.time, "sleep", lambda _: pytest.fail("it waits although nothing runs"))
    feeder.feed(run, Path())
    assert taken == [[1, 3, 5], [0, 2], [4]] and all(each.verdict for each in status.read_all(run).values())
