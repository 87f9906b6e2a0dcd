"""Reports from flight records of NCCL's shape. No NCCL has written these: they follow torch's source."""

import signal

import pytest

from orchestrate.job.messages import Collective, Sample
from orchestrate.job.patches.torch_collectives import read_entries
from orchestrate.job.supervisor import stall_report
from orchestrate.runs import hints
from orchestrate.runs.records import Exit, Outcome
from orchestrate.runs.verdicts import RankEnd, judge

GROUPS = {"0": [0, 1, 2, 3], "a": [0, 1], "b": [1, 3], "c": [3, 2]}
WATCHDOG = "[Rank 0] Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7, OpType=ALLREDUCE) ran for 600 s"


def rank_with(*calls, finished=1):
    """Each call is a group, a name and a number, and perhaps a size. All but the first `finished` are open."""
    entries = [
        {
            "process_group": [group, ""],
            "profiling_name": f"nccl:{name}",
            "is_p2p": not number,
            "collective_seq_id": number,
            "input_sizes": [size or [4]],
            "input_dtypes": ["Float"],
            "retired": index < finished,
            "state": "scheduled",
            "time_created_ns": index,
        }
        for index, (group, name, number, *size) in enumerate([("0", "all_reduce", 1), *calls])
    ]
    return Sample(where="train.py:1", joined=True, **read_entries(entries, GROUPS))


def diagnose(*samples, **more):
    return stall_report.diagnose(dict(enumerate(samples)), {}, **more)


def test_a_chain_of_waits_is_followed_across_groups_past_a_bystander():
    found = diagnose(rank_with(("a", "all_reduce", 1)), rank_with(("b", "all_reduce", 1)), rank_with(), rank_with())
    assert (found.culprit, found.lines[0]) == (3, "rank 3 has not entered all_reduce #1 among ranks 1, 3. It is at")


def test_a_coalesced_receive_names_its_peer_by_its_rank_in_the_job():
    receives = rank_with(("c", "coalesced", 0), ("c", "recv 1<-0", 0))
    found = diagnose(rank_with(), rank_with(), receives, rank_with())
    assert (found.culprit, found.lines[0]) == (3, "rank 3 has not sent to rank 2. It is at")
    assert "rank 2 waits in recv from rank 3 at train.py:1" in found.lines


@pytest.mark.parametrize(
    ("odd", "words"),
    [(("0", "broadcast", 2), "is in broadcast #2"), (("0", "all_reduce", 2, 5), "is in all_reduce #2 of 5 Float")],
)
def test_a_mismatch_blames_the_minority(odd, words):
    usual = rank_with(("0", "all_reduce", 2))
    found = diagnose(usual, usual, rank_with(odd), usual)
    assert found.culprit == 2
    assert words in found.lines[0]


def test_two_ranks_that_wait_for_each_other_are_both_named_and_neither_is_blamed():
    found = diagnose(rank_with(("a", "recv 0<-1", 0)), rank_with(("a", "recv 1<-0", 0)))
    assert (found.culprit, found.hopeless) == (None, True)
    assert "wait for each other" in found.lines[-1]


def test_ranks_that_spin_in_a_call_without_a_record_are_connecting():
    spinning = Sample(collective=Collective("all_reduce"), is_computing=True)
    assert "NCCL is still connecting" in diagnose(spinning, spinning).lines[-1]


def test_the_watchdogs_message_is_found_above_its_frames():
    frames = [f"frame #{n}: c10d::ProcessGroupNCCL::Watchdog::run() + 0x{n} (libtorch_cuda.so)" for n in range(15)]
    words = hints.last_words("\n".join([WATCHDOG, *frames, *["terminate called"] * 20, *frames]))
    assert RankEnd(0, exit=Exit(1, -signal.SIGABRT, last_words=words)).timed_out


@pytest.mark.slow
def test_after_the_watchdog_the_rank_that_never_entered_is_blamed_with_its_line(project):
    """Rank 0 dies as torch's watchdog makes it, while it waits in a real collective."""
    body = f"""
        dist.init_process_group("gloo")
        if rank == 1:
            time.sleep(600)  # the culprit
        dist.all_reduce(torch.ones(1), async_op=True)
        time.sleep(1)
        print({WATCHDOG!r}, *[f"frame #{{n}}: c10d" for n in range(15)], sep="\\n", file=sys.stderr)
        os.abort()
    """
    app = project.app(body, "import torch, torch.distributed as dist")
    project.run("-l", "-n2", "--app", app, "hydra.launcher.stall_report_s=0", code=1)
    failure = project.jobs()[0]["failure"]
    assert (failure["rank"], failure["kind"]) == (1, "hang")
    assert "# the culprit" in failure["message"]


@pytest.mark.parametrize(
    ("error", "fix", "blames_host"),
    [
        ("CUDA error: device-side assert triggered", "index out of range", False),
        ("CUDA error: uncorrectable ECC error encountered", "administrator", True),
        ("NCCL error: unhandled system error. ncclSystemError: System call failed", "doctor", False),
        ("ncclInvalidUsage: Duplicate GPU detected : rank 0 and rank 1 both on CUDA device", "one GPU", False),
    ],
)
def test_errors_of_cuda_and_nccl_get_a_cause_and_a_fix(error, fix, blames_host):
    verdict = judge([RankEnd(0, outcome=Outcome(1, error), exit=Exit(1, 1))], None)
    assert fix in verdict.detail
    assert verdict.blames_host == blames_host
