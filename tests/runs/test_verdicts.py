import signal

import pytest

from orchestrate.job.messages import Collective, Sample
from orchestrate.job.supervisor import stall_report
from orchestrate.runs import hints
from orchestrate.runs.records import Exit, Outcome, Placement, State, Stop
from orchestrate.runs.verdicts import RankEnd, judge

LOST_PEER = "RuntimeError: [gloo/transport/tcp/pair.cc:547] Connection closed by peer [127.0.0.1]:1"


def raised(rank, time, error):
    return RankEnd(rank, outcome=Outcome(time, error), exit=Exit(time, 1))


def returned(rank, signalled=False, **outcome):
    return RankEnd(rank, outcome=Outcome(1, **outcome), exit=Exit(1, 0, signalled=signalled))


@pytest.mark.parametrize(
    ("hosts", "times", "rank", "host"),
    [
        (["a", "b", "b"], [5, 5, 5], None, None),  # srun was killed.
        (["a", "a", "a"], [5, 5, 5], None, None),
        (["a", "b", "b"], [5, 4, 4], 1, "b"),
        ([None, None, "b"], [5, 5, 6], None, None),
        (["a", None, None], [6, 6, 5], 2, None),
    ],
)
def test_of_ranks_that_were_lost_at_one_moment_none_is_picked_at_random(hosts, times, rank, host):
    ends = [RankEnd(r, hosts[r] and Placement(hosts[r], [], 0), lost=times[r]) for r in range(3)]
    verdict = judge(ends, None)
    assert (verdict.failure.rank, verdict.failure.host, verdict.blames_host) == (rank, host, host is not None)


def test_a_lost_connection_is_not_the_cause_even_when_its_clock_is_early():
    assert (
        judge([raised(0, 1, LOST_PEER), raised(1, 9, "ValueError"), raised(2, 5, "KeyError")], None).failure.rank == 2
    )


def test_a_programs_own_connection_error_is_its_own():
    verdict = judge([returned(0), raised(1, 2, "ConnectionResetError: Connection reset by peer")], None)
    assert (verdict.failure.rank, verdict.failure.kind) == (1, "exception")


def test_nccls_abort_after_a_lost_peer_is_not_the_cause():
    aborted = RankEnd(0, exit=Exit(1, -signal.SIGABRT, last_words="NCCL error: remote process exited"))
    assert judge([aborted, RankEnd(1, exit=Exit(2, -signal.SIGKILL))], None).failure.rank == 1


TERMINATED = RankEnd(0, exit=Exit(1, -signal.SIGTERM, signalled=True))


@pytest.mark.parametrize(
    ("end", "stop", "state"),
    [
        (returned(0, True, asks_to_stop=True, told_to_stop=True), Stop.TIMEOUT, State.STOPPED),
        (returned(0, asks_to_stop=True, told_to_stop=True), None, State.STOPPED),
        (returned(0, True, asks_to_stop=True), Stop.INTERRUPT, State.COMPLETED),
        (returned(0, True), Stop.INTERRUPT, State.STOPPED),
        (returned(0, True), Stop.CANCEL, State.CANCELLED),
        (TERMINATED, Stop.INTERRUPT, State.CANCELLED),
        (TERMINATED, Stop.TIMEOUT, State.FAILED),
        (TERMINATED, None, State.FAILED),
        (raised(0, 1, "OSError: No space left on device"), Stop.PREEMPT, State.STOPPED),
    ],
)
def test_how_a_stop_ends(end, stop, state):
    assert judge([end], stop).state is state


@pytest.mark.parametrize(
    ("error", "visibility", "fix"),
    [
        ("torch.OutOfMemoryError: CUDA out of memory. Tried to allocate", "own", "batch size"),
        ("CUDA error: invalid device ordinal", "own", "gpu_visibility=all"),
        ("CUDA error: all CUDA-capable devices are busy or unavailable", "all", "gpu_visibility=own"),
        ("CUDA error: CUDA-capable device(s) is/are busy or unavailable", "all", "gpu_visibility=own"),
        ("unable to write to file </torch_1_2_0>: No space left on device (28)", "all", "--shm-size"),
    ],
)
def test_known_failures_get_their_fix(error, visibility, fix):
    assert fix in judge([raised(0, 1, error)], None, gpu_visibility=visibility).detail


def test_a_wrong_ordinal_is_not_put_down_to_hiding_when_nothing_is_hidden():
    assert hints.fix_for("invalid device ordinal", "all") is None


def test_the_report_puts_the_odd_one_out_first():
    waiting = Sample(where="train.py:88 in step: loss.backward()", joined=True, collective=Collective("all_reduce", 42))
    samples = dict.fromkeys(range(8), waiting) | {1: Sample(worker=0, worker_where="data.py:31 in f: {is}")}
    assert stall_report.diagnose(samples, dict.fromkeys(range(8), "node1")) == stall_report.Diagnosis(
        [
            "rank 1 (node1) has not entered all_reduce #42. It is waiting for loader worker 0, which is at",
            "  data.py:31 in f: {is}",
            "ranks 0, 2-7 wait in all_reduce #42 at train.py:88 in step: loss.backward()",
        ],
        culprit=1,
        hopeless=True,
        symptom="has not entered all_reduce #42. It is waiting for loader worker 0, which is at\n"
        "  data.py:31 in f: {is}",
    )


@pytest.mark.parametrize(("finished", "transport"), [(0, True), (5, False)])
def test_all_ranks_in_their_first_collective_point_to_doctor(finished, transport):
    sample = Sample(collective=Collective("all_reduce", finished + 1), finished_collectives=finished)
    found = stall_report.diagnose({0: sample, 1: sample}, {})
    assert (found.culprit, found.hopeless, "doctor" in found.lines[-1]) == (None, True, transport)


def test_a_rank_that_has_finished_is_the_culprit_of_those_that_wait():
    found = stall_report.diagnose({0: Sample(collective=Collective("all_reduce", 3))}, {}, finished=[1])
    assert (found.culprit, found.lines[0]) == (1, "rank 1 has already finished")


def test_a_rank_that_no_longer_answers_is_lost_even_if_nobody_waits_for_it():
    found = stall_report.diagnose({1: None}, {1: "node2"}, finished=[0])
    assert found.hopeless
    failure = judge([RankEnd(0), RankEnd(1)], None, found).failure
    assert (failure.rank, failure.kind) == (1, "lost")
    assert "(node2) does not answer" in failure.message
