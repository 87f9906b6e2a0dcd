"""The supervisor's decisions, on reports that the tests make up."""

import array
import base64
import json

import pretend
import pytest

from orchestrate.checks.reports import Batches, Draws, Group, Inbox, Mistake, Outbox, TrainingLoader, Weights
from orchestrate.checks.supervisor.monitor import Monitor
from orchestrate.runs.folder import AttemptFolder
from orchestrate.util import environment

RANKS = 4
GROUP = Group("all.1", RANKS)


class Job:
    def __init__(self, path):
        self.clock = pretend.ScriptedClock()
        self.folder = AttemptFolder(path, 0, 0)
        self.monitor = Monitor(pretend.job(0, ranks=RANKS), self.folder, [], self.clock)

    def tell(self, rank, report):
        self.monitor.take([(rank, json.dumps([type(report).__name__, report], default=vars))])

    def sample(self, step, biases, sync="averaged"):
        """Each rank's model has the same weight, and that bias. A rank with None has not sampled this step."""
        for rank, bias in enumerate(biases):
            if bias is not None:
                sums = base64.b64encode(array.array("f", [1, 1, bias, 1]).tobytes()).decode()
                self.tell(rank, Weights(GROUP, step, sums, sync, names=["weight", "bias"] if rank == 0 else None))

    def found(self):
        return [(each.check, each.step, each.ranks) for each in self.folder.findings()]

    def found_at_the_end(self, has_completed=True):
        self.monitor.conclude(has_completed)
        return self.found()


@pytest.fixture
def job(tmp_path):
    return Job(tmp_path)


def test_the_odd_replica_is_named_once_it_has_differed_for_long(job):
    job.sample(1, [1, 1, 1, 1])
    job.sample(3, [1, 1, 2, 1])
    job.sample(15, [1, 1, 3, 1])
    assert job.found() == []
    job.sample(31, [1, 1, 4, 1])
    assert job.found() == [("replicas_differ", 3, [2])]
    assert "copies of bias have differed between rank 2 and the others" in job.folder.findings()[0].message


@pytest.mark.parametrize(
    "later",
    [[5, 5, 5, 5], [1, 1, 1.0000002, 1], [float("nan"), 1, 1, 1], [1, 1, float("inf"), 1]],
    ids=["equal again", "rounding", "NaN", "infinite"],
)
def test_replicas_that_do_not_stay_apart_get_no_finding(job, later):
    job.sample(3, [1, 2, 3, 4])
    job.sample(63, later)
    assert job.found_at_the_end() == []


def test_only_steps_that_all_ranks_have_sampled_are_compared(job):
    job.sample(63, [1, 2, None, None])
    job.sample(127, [3, 3, 3, 3])
    job.sample(191, [None, 4, 5, 6])
    assert job.found_at_the_end() == []


def test_steps_under_no_sync_may_be_local_sgd_for_a_long_time(job):
    job.sample(1, [1, 2, 3, 4], "no_sync")
    job.sample(511, [1, 2, 3, 4], "no_sync")
    assert job.found() == []
    job.sample(1023, [1, 2, 3, 4], "no_sync")
    assert job.found() == [("replicas_differ", 1, [0, 1, 2, 3])]


def test_one_ranks_word_exempts_a_model(job):
    job.sample(1, [1, 2, 3, 4])
    job.tell(3, Weights(GROUP, 9, "", "bypassed", is_exempt=True))
    job.sample(63, [1, 2, 3, 4])
    assert job.found_at_the_end() == []


@pytest.mark.parametrize("has_completed", [True, False])
def test_a_short_difference_counts_only_if_the_program_has_ended_with_it(job, has_completed):
    job.sample(3, [1, 2, 3, 4])
    assert bool(job.found_at_the_end(has_completed)) is has_completed


def test_a_nan_is_blamed_on_the_rank_that_had_it_first(job):
    for rank in (0, 1, 3):
        job.tell(rank, Mistake("not_finite", 6, "", onset=12))
    assert job.found() == []
    job.tell(2, Mistake("not_finite", 5, "", onset=10))
    assert job.found() == [("not_finite", 5, [2])]


def test_no_rank_is_blamed_for_a_nan_while_another_has_not_reported(job):
    job.tell(0, Mistake("not_finite", 6, "", onset=12))
    job.tell(1, Mistake("not_finite", 5, "", onset=10))
    job.clock.sleep(16)
    job.monitor.take([])
    assert job.found() == [("not_finite", 5, [0, 1])]
    assert "began" not in job.folder.findings()[0].message


@pytest.mark.parametrize(
    ("data", "losses", "ranks"), [("abab", "xyxz", [0, 2]), ("aaaa", "wxyz", None), ("abcd", "xxxx", None)]
)
def test_ranks_share_their_batches_only_if_data_and_losses_agree(job, data, losses, ranks):
    for rank in range(RANKS):
        job.tell(rank, Batches(GROUP, 8, data[rank], losses[rank], "line"))
    assert job.found() == ([("same_batches", 1, ranks)] if ranks else [])


@pytest.mark.parametrize(
    ("items", "trains", "is_found"), [("abcd", True, True), ("aaaa", True, False), ("abcd", False, False)]
)
def test_the_same_draws_count_on_different_items_of_a_training(job, items, trains, is_found):
    for rank in range(RANKS):
        job.tell(rank, Draws(5, {"numpy's generator": "state"}, items[rank], "Images"))
        job.tell(rank, TrainingLoader(5 if trains else 6, 1, "line"))
    assert job.found_at_the_end() == [("same_augmentation", 1, [0, 1, 2, 3])] * is_found


def test_lines_that_were_cut_short_are_passed_over(job, tmp_path, monkeypatch):
    monkeypatch.setenv(environment.SOCKETS, str(tmp_path))
    inbox = Inbox(str(tmp_path))
    assert inbox.take() == []
    Outbox().send(Mistake("zero_lr", 3, "text"))
    with (tmp_path / "checks.jsonl").open("a") as file:
        file.write('["Mistake", {}]\n["Mistake", {"che')
    job.monitor.take((0, line) for line in inbox.take())
    assert inbox.take() == []
    job.monitor.conclude(has_completed=True)
    with job.folder.findings_record.open("a") as file:
        file.write('{"check": "eval_')
    assert job.found() == [("zero_lr", 3, [0])]
