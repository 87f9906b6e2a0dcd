"""The site file that `init` writes, from replies such as large clusters give."""

import pytest
import yaml

from orchestrate.backends.slurm.site import Association, Site, parse_partitions
from orchestrate.cli import site_file
from orchestrate.runs.settings import Settings

PARTITIONS = """\
PartitionName=cpu AllowGroups=ALL AllowAccounts=ALL Default=YES MaxTime=7-00:00:00 PreemptMode=OFF State=UP
PartitionName=gpu AllowGroups=ALL DenyAccounts=teaching Default=NO MaxTime=2-00:00:00 PreemptMode=REQUEUE State=UP
PartitionName=short AllowGroups=ALL AllowAccounts=ALL Default=NO MaxTime=00:30:00 PreemptMode=OFF State=UP
PartitionName=physics AllowGroups=physics AllowAccounts=ALL Default=NO MaxTime=UNLIMITED PreemptMode=OFF State=UP
PartitionName=old AllowGroups=ALL AllowAccounts=ALL Default=NO MaxTime=UNLIMITED PreemptMode=OFF State=DRAIN
"""
NODES = """\
cpu|400|128|256000|(null)|(null)
gpu|20|64|512000|gpu:a100:4(S:0-1),shard:a100:16(S:0-1)|ib,a100
gpu|8|96+|1024000+|gpu:h100:8(S:0-1)|ib,h100
short|2|32|128000|gpu:2|(null)
physics|100|64|512000|gpu:h200:8|(null)
old|500|16|64000|gpu:k80:8|(null)
"""


def written(associations=None, default_account="", qos_limits=None, groups=("users",)):
    partitions = parse_partitions(PARTITIONS, NODES, set(groups))
    return site_file.text(Site("big", partitions, associations, default_account, qos_limits or {}, "30 sec"), "big")


def account(name, qos=("normal",), partition="", **limits):
    return Association(name, partition, list(qos), "", limits)


def test_the_open_partition_with_the_most_gpus_is_chosen():
    text = written()
    assert yaml.safe_load(text) == {"partition": "gpu", "gpus_per_node": "auto", "cpus_per_task": 12}
    assert "20 node(s) with 4 a100 GPU(s), 64 cores and 500 GB (constraint: ib,a100)" in text
    assert "physics" not in text
    assert "k80" not in text
    assert yaml.safe_load(written(groups=["physics"]))["partition"] == "physics"


def test_what_slurm_does_not_tell_is_marked():
    assert "TODO: Slurm's accounting does not answer" in written()
    assert "TODO: Slurm lists no account of yours" in written([])
    assert written([account("vision")]).count("TODO") == 1


def test_the_account_is_one_that_the_partition_admits():
    assert yaml.safe_load(written([account("a"), account("b")], "b"))["account"] == "b"
    assert yaml.safe_load(written([account("teaching"), account("b")], "teaching"))["account"] == "b"
    student = yaml.safe_load(written([account("teaching")], "teaching"))
    assert student["partition"] == "short"
    assert student["timeout_min"] == 30


@pytest.mark.parametrize(
    ("association", "qos_limits"),
    [
        (account("a", time="00:45:00"), {}),
        (account("a"), {"normal": {"time": "00:45:00"}}),
        (account("a", qos=["tiny"]), {"tiny": {"time": "00:45:00"}, "normal": {"time": "00:10:00"}}),
    ],
)
def test_the_time_limit_is_one_that_slurm_accepts(association, qos_limits):
    assert yaml.safe_load(written([association], qos_limits=qos_limits))["timeout_min"] == 45


def test_a_qos_is_named_only_where_slurm_would_refuse_a_job_without():
    assert "qos" not in yaml.safe_load(written([account("a", qos=["long", "normal"])]))
    assert yaml.safe_load(written([account("a", qos=["long"])]))["qos"] == "long"


def test_an_account_that_looks_like_a_number_stays_text():
    assert yaml.safe_load(written([account("0123")]))["account"] == "0123"


def test_every_line_that_is_commented_out_is_a_setting():
    lines = [line[2:] for line in written().splitlines() if line.startswith("# ")]
    offered = {line.split(":")[0] for line in lines if line.split(":")[0].islower() and " " not in line.split(":")[0]}
    assert offered == {"account", "qos", "mem_gb", "timeout_min", "setup"}
    assert offered <= Settings.__dataclass_fields__.keys()
