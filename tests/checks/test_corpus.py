"""Each mistake gets its finding and no other, each right program gets none, and the checks change no result."""

import functools

import case_sweeps
import pytest
import training_corpus
from harness import log_of
from training_corpus import CASES, MISTAKES, RIGHT, results_of

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1200)]
IN_CI = {
    *("unfrozen_after_wrapping", "bad_batch_on_one_rank", "stream_not_sharded", "no_set_epoch"),
    *("generator_in_the_dataset", "head_replaced_after_the_optimizer", "no_zero_grad", "validation_in_mid_epoch"),
    *("schedule_of_one_epoch", "gan", "local_sgd_under_no_sync", "validation_with_batch_norm", "tensor_parallel"),
    *("pickled_and_swapped", "rolled_back_after_a_nan"),
}


def cases(names):
    return pytest.mark.parametrize("case", case_sweeps.marked(names, long=set(names) - IN_CI))


@pytest.fixture(scope="module")
def job_of(shared_project, request):
    @functools.cache
    def jobs(checks):
        chosen = case_sweeps.selected(request, CASES)
        return training_corpus.sweep(shared_project, chosen, f"hydra.launcher.checks={checks}")

    def job_of(case, checks="warn"):
        job = jobs(checks)[case]
        assert job["state"] == "completed", job["failure"]
        assert "job runs without" not in log_of(job, "rank0.err")
        return job

    return job_of


@cases([case for case, mistake in MISTAKES.items() if mistake.check])
def test_a_mistake_is_named(job_of, case):
    mistake = MISTAKES[case]
    (finding,) = job_of(case)["findings"]
    assert finding["check"] == mistake.check
    assert finding["step"] == mistake.step
    assert finding["ranks"] == list(mistake.ranks)
    assert mistake.words in finding["message"]


@cases([case for case, mistake in MISTAKES.items() if not mistake.check])
def test_a_kind_that_the_manual_calls_unfound_is_not_taken_for_another(job_of, case):
    assert job_of(case)["findings"] == []


@cases(RIGHT)
def test_a_right_program_gets_no_finding(job_of, case):
    assert job_of(case)["findings"] == []


@pytest.mark.long
@pytest.mark.parametrize("case", CASES)
def test_the_checks_change_nothing(job_of, case):
    """That is: weights, buffers, gradients, the generators' states, and each graph that torch.compile makes."""
    without = job_of(case, "none")
    assert without["findings"] == []
    assert all(results_of(without))
    assert results_of(job_of(case)) == results_of(without)
