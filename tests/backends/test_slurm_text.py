"""What we send to Slurm and read from it, without a cluster."""

import random

import pytest

from orchestrate.backends.slurm import reasons, scheduler, stops
from orchestrate.backends.slurm.scheduler import Entry
from orchestrate.runs.records import Stop


@pytest.mark.parametrize("seed", range(100))
def test_any_reply_of_squeue_or_sacct_is_read(seed):
    rng = random.Random(seed)
    expected = {}
    lines = ["squeue: warning: 12|NOT a line"]
    for job in rng.sample(range(1, 10**7), 5):
        state, suffix = rng.choice([("PENDING", ""), ("NODE_FAIL", ""), ("CANCELLED", " by 1000")])
        reason = rng.choice([None, "None", "Priority", "ReqNodeNotAvail, UnavailableNodes:n[1-2]|x"])
        starts = sorted(rng.sample(range(0, 100, 10), rng.randrange(1, 4)))
        spans = [(start, start + rng.randrange(5)) for start in starts]
        text = ",".join(str(a) if a == b else f"{a}-{b}" for a, b in spans) + rng.choice(["", "%4"])
        id, ids = rng.choice(
            [
                (job, [f"{job}"]),
                (f"{job}_3", [f"{job}_3"]),
                (f"{job}_[{text}]", [f"{job}_{i}" for a, b in spans for i in range(a, b + 1)]),
            ]
        )
        lines += [f"{id}|{state}{suffix}" + (f"|{reason}" if reason else ""), f"{job}.batch|FAILED", ""]
        expected |= dict.fromkeys(ids, Entry(state, "" if reason in (None, "None") else reason))
    assert scheduler.parse_states("\n".join(lines)) == expected


def test_a_users_text_cannot_pose_as_a_field():
    reply = "JobId=7 JobName=x JobState=CANCELLED\n JobState=RUNNING Reason=None\n Comment=JobState=FAILED Reason=X"
    assert scheduler.parse_fields(reply) == {"JobState": "RUNNING", "Reason": "None", "Comment": "JobState=FAILED"}


@pytest.mark.parametrize(
    ("signal", "fields", "left", "reason"),
    [
        (Stop.TIMEOUT, {"JobState": "RUNNING"}, 100, Stop.TIMEOUT),
        (Stop.TIMEOUT, {"JobState": "RUNNING"}, 5000, Stop.PREEMPT),
        (Stop.TIMEOUT, {"JobState": "RUNNING", "PreemptTime": "2030-01-01T00:00:00"}, 100, Stop.PREEMPT),
        (Stop.TERMINATE, {"JobState": "COMPLETING"}, 0, Stop.PREEMPT),
        (Stop.TERMINATE, {"JobState": "COMPLETING", "Reason": "TimeLimit"}, 0, Stop.TIMEOUT),
        (Stop.TERMINATE, {"JobState": "CANCELLED"}, 0, Stop.CANCEL),
    ],
)
def test_why_slurm_signalled(signal, fields, left, reason):
    assert stops.true_reason(signal, fields, left, warning_s=120) is reason


def test_a_dry_run_prints_one_script_for_each_set_of_resources(project):
    extra = "+hydra.launcher.additional_parameters={exclusive:true,contiguous:false,begin:null}"
    said = project.run("-g", "--dry-run", "site=example", "tasks_per_node=2,4", "seed=0,1", extra, env={"PATH": ""}).out
    assert said.count("#!/bin/bash") == said.count("module load cuda") == said.count("#SBATCH --exclusive\n") == 2
    assert "--gpus-per-node=4" in said
    assert "--partition=gpu" in said
    assert "contiguous" not in said
    assert "begin" not in said


@pytest.mark.parametrize("override", ["hydra.launcher.comment='a\n#SBATCH --x'", "hydra.sweep.dir='100%j'"])
def test_text_that_sbatch_would_misread_is_refused(project, override):
    assert "line break" in project.refused("-g", "--dry-run", override)


def test_the_nodes_of_a_partition():
    reply = """\
a1|gpu*|mix-|64|gpu:a100:4(S:0-1),gpu:a100_1g.5gb:3(S:0),shard:8
a1|long|mix-|64|gpu:a100:4(S:0-1),gpu:a100_1g.5gb:3(S:0),shard:8
a2|gpu*|idle*|32|gpu:8
b1|long|drain|128|(null)
c1|old|alloc|8|gpu:2080:2
"""
    a1 = scheduler.Node(64, 7, True)
    a2 = scheduler.Node(32, 8, False)
    b1 = scheduler.Node(128, 0, False)
    assert scheduler.parse_nodes(reply, None) == {"a1": a1, "a2": a2}
    assert scheduler.parse_nodes(reply, "gpu,long") == {"a1": a1, "a2": a2, "b1": b1}
    assert scheduler.parse_nodes(reply, "old") == {"c1": scheduler.Node(8, 2, True)}


@pytest.mark.parametrize("head", ["\ufeff# @package hydra.launcher", "# Ours\r\n# @package hydra.launcher", "---"])
def test_a_site_file_is_read_however_it_begins(project, head):
    project.write("myconf/site/mine.yaml", f"{head}\npartition: ours\n")
    assert "--partition=ours" in project.run("-g", "--dry-run", "-cd", "myconf", "site=mine").out


@pytest.mark.parametrize(
    ("complaint", "passes"),
    [
        ("sbatch: error: Batch job submission failed: Zero Bytes were transmitted or received", True),
        ("sbatch: error: Batch job submission failed: Slurm backup controller in standby mode", True),
        ("sbatch: error: Batch job submission failed: Resource temporarily unavailable", True),
        ("allocation failure: Unable to contact slurm controller (connect failure)", True),
        ("sbatch: error: Batch job submission failed: Slurm internal error, contact system administrator", False),
        ("sbatch: error: Connection timed out; contact support\nsbatch: error: Batch job submission failed: x", False),
    ],
)
def test_only_slurms_own_words_say_that_the_controller_is_away(complaint, passes):
    assert scheduler.is_silence(complaint) == passes


def test_the_gpus_of_each_node():
    reply = """
     Nodes=a[1-2] CPU_IDs=0-3 Mem=0 GRES=gpu:a100:3(IDX:0-1,3),nic:1(IDX:0)
     Nodes=b CPU_IDs=0 Mem=0 GRES=gpu:v100:1(IDX:2),gpu:t4:1(IDX:5)
    """
    assert scheduler.parse_gpus(reply) == {"a[1-2]": ["0", "1", "3"], "b": ["2", "5"]}


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("Priority", "other jobs are ahead"),
        ("QOSMaxGRESPerUser", "your other jobs use all"),
        ("QOSMaxWallDurationPerJobLimit", "more than one job may have"),
        ("AssocGrpGRES", "your group's jobs use all"),
        ("AssocGrpCPUMinutesLimit", "computing time left"),
        ("ReqNodeNotAvail, Reserved for maintenance", "overlap a maintenance"),
        ("ReqNodeNotAvail, UnavailableNodes:n[1-2]", "are down"),
        ("SomethingNew", "Slurm holds it"),
    ],
)
def test_slurms_reason_is_put_into_words(code, words):
    said = reasons.in_words(scheduler.Entry("PENDING", code))
    assert words in said
    assert said.endswith(f"({code})")
