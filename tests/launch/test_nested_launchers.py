"""A script that starts ranks itself must not run once for each of ours."""

import pytest

from orchestrate.launch import nested_launchers
from orchestrate.runs.records import Program, Size
from orchestrate.util.errors import Refused


def check(tmp_path, text, nodes, tasks):
    script = tmp_path / "run.sh"
    script.write_text(f"#!/bin/bash\nset -e\n{text}\n")
    program = Program("script", str(script), [], str(tmp_path), [], runner="exec")
    nested_launchers.refuse(program, Size(nodes=nodes, tasks_per_node=tasks, gpus_per_node=0))


@pytest.mark.parametrize(
    ("text", "nodes", "tasks"),
    [
        ('export A=1\ntorchrun --standalone --nproc_per_node=2 train.py "$@"', 1, 2),
        ("torchrun --nnodes 1 --nproc_per_node 8 train.py", 2, 1),
        ("torchrun --nnodes $NNODES --node_rank $NODE_RANK \\\n  --nproc_per_node 8 train.py", 2, 8),
        ("CUDA_VISIBLE_DEVICES=0,1 python -m torch.distributed.launch train.py", 1, 2),
        ('LAUNCH="accelerate launch --num_processes 4"\n$LAUNCH train.py', 1, 4),
        ("cd src && A=1 deepspeed train.py", 1, 2),
        ("echo $RANK; /opt/env/bin/torchrun train.py", 1, 2),
    ],
)
def test_a_launcher_in_every_rank_is_refused(tmp_path, text, nodes, tasks):
    with pytest.raises(Refused, match="separate trainings"):
        check(tmp_path, text, nodes, tasks)


@pytest.mark.parametrize(
    ("text", "nodes", "tasks"),
    [
        ("torchrun --standalone --nproc_per_node=2 train.py", 1, 1),
        ("torchrun --nnodes=2 --node_rank=$GROUP_RANK train.py", 2, 1),
        ('if [ -z "$RANK" ]; then torchrun train.py; else python train.py; fi', 1, 2),
        (
            "# torchrun train.py\necho no torchrun here\npython train.py --deepspeed ds.json --strategy deepspeed x",
            1,
            2,
        ),
        ("python torchrun_example.py", 1, 2),
    ],
)
def test_a_script_that_trains_once_is_accepted(tmp_path, text, nodes, tasks):
    assert check(tmp_path, text, nodes, tasks) is None


def write_inner(tmp_path):
    (tmp_path / "scripts").mkdir()
    (tmp_path / "scripts/middle").write_text('#!/bin/sh\n. "$(dirname "$0")"/inner.sh\n./run.sh')
    (tmp_path / "scripts/inner.sh").write_text("torchrun --standalone train.py")
    (tmp_path / "env.sh").write_text('[ -z "$RANK" ] && export RANK=0')


@pytest.mark.parametrize(
    "text",
    [
        "bash scripts/inner.sh --lr 1",
        'HERE=$(dirname "$0")\nexec "$HERE/scripts/inner.sh"',
        'source "${ROOT}"/scripts/inner.sh',
        "source env.sh; ./scripts/middle",
    ],
)
def test_a_launcher_in_a_script_that_it_calls_is_refused(tmp_path, text):
    write_inner(tmp_path)
    with pytest.raises(Refused, match=r"^inner\.sh starts ranks itself"):
        check(tmp_path, text, 1, 2)


@pytest.mark.parametrize(
    "text",
    ['if [ "$RANK" = 0 ]; then bash scripts/inner.sh; fi', "# bash scripts/inner.sh\nsource env.sh; python train.py"],
)
def test_a_script_that_not_every_rank_calls_is_accepted(tmp_path, text):
    write_inner(tmp_path)
    assert check(tmp_path, text, 1, 2) is None


def test_the_command_refuses_it_however_it_is_named(project):
    project.write("run.sh", "torchrun train.py")
    for program in (["--exec=bash", "--", "run.sh"], ["--module=torch.distributed.run", "--", "train.py"]):
        assert "starts ranks itself" in project.refused("-l", "-n2", *program)
    assert not list(project.path.glob("outputs/*/*"))
