"""NFS may list an attempt's folder, and for a while show nothing in it."""

from dataclasses import replace

import pretend
import pytest

from orchestrate.runs import ledger


def test_an_allocation_does_not_take_a_packed_job_whose_attempt_it_cannot_see_yet(tmp_path):
    run = pretend.new_run(tmp_path)
    (job,) = pretend.submit(run, replace(pretend.job(0), pool="pool"))
    assert ledger.next_attempt(run, job, run.attempts_of(job), "3-0").number == 0
    run.attempt(0, 0).path.mkdir()
    with pytest.raises(ledger.Superseded):
        ledger.next_attempt(run, job, run.attempts_of(job), "3-0")
