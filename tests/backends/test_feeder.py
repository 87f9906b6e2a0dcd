import dataclasses
from pathlib import Path

import pretend
import pytest

from orchestrate.backends.slurm import arrays, ends, feeder, scheduler
from orchestrate.driver.steps import Feeding
from orchestrate.runs import ledger, status
from orchestrate.runs.records import State, Verdict
from orchestrate.util.system import ProcessId


def test_packed_jobs_and_others_that_wait_together_do_not_hold_each_other_up(tmp_path, monkeypatch):
    run = pretend.new_run(tmp_path)
    taken = []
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
    assert not Feeding(run, Path()).advance(), "it waits although nothing runs"
    assert taken == [[1, 3, 5], [0, 2], [4]]
    assert all(each.verdict for each in status.read_all(run).values())


@pytest.mark.parametrize(
    ("others", "is_held_up"),
    [("RUNNING", True), ("PENDING", True), ("CANCELLED", False), ("", False), ("slurm", False), ("local", False)],
)
def test_only_jobs_that_slurm_still_has_count_against_the_runs_parallelism(tmp_path, monkeypatch, others, is_held_up):
    """`others` is the state of two jobs in Slurm, or the backend for which a process on another host holds them."""
    run = pretend.new_run(tmp_path)
    *theirs, ours = [pretend.job(number, backend="slurm", array_parallelism=2) for number in range(3)]
    if others.islower():
        theirs = [dataclasses.replace(job, backend=others, owner=ProcessId("far", "far", 1, 0)) for job in theirs]
    else:
        theirs = [job.with_handle(f"7_{job.number}") for job in theirs]
    pretend.submit(run, *theirs, dataclasses.replace(ours, owner=ProcessId.own()))

    monkeypatch.setattr(scheduler, "max_array_size", lambda _: 1001)
    monkeypatch.setattr(scheduler, "cluster_name", lambda: None)
    monkeypatch.setattr(scheduler, "states", lambda ids, _: dict.fromkeys(ids, scheduler.Entry(others)))
    monkeypatch.setattr(ends, "LATE_RECORD_S", 0)
    monkeypatch.setattr(
        arrays, "submit_one", lambda _, __, some: not ledger.note_handle(run, [some[0].with_handle("8")])
    )
    assert Feeding(run, Path()).advance() == is_held_up
    assert run.job(2).handle == (None if is_held_up else "8")
