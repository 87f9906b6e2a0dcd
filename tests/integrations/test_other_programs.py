import pytest
from harness import COLD

import orchestrate


def history(project):
    rows = orchestrate.Run(project.status()["dir"]).metrics()
    assert all(row.pop("time") and row.pop("attempt") == 0 for row in rows)
    return rows


@pytest.mark.slow
def test_tensorboards_scalars_become_metrics_and_no_framework_is_imported(project):
    script = """
        import sys, torch
        from torch.utils.tensorboard import SummaryWriter
        with SummaryWriter("board") as writer:
            writer.add_scalar("train/loss", torch.tensor([0.5]), 3)
            writer.add_scalars("accuracy", {"a": 1, "b": 0.25}, global_step=4)
        assert not {"lightning", "transformers"} & sys.modules.keys()
    """
    project.run("-l", "--script", project.write("s.py", script), COLD)
    assert history(project) == [
        {"job": 0, "step": 3, "train/loss": 0.5},
        {"job": 0, "step": 4, "accuracy/a": 1, "accuracy/b": 0.25},
    ]


def test_any_program_runs_as_ranks_and_patterns_read_its_metrics(project):
    script = """
        #!/bin/sh
        echo "$RANK of $WORLD_SIZE: $1"
        printf 'iter 1: loss 4.25, time 3ms\\riter 2: loss 1e-2, time 3ms\\n'
        printf 'step 2: train loss 3, val loss 3.5' >&2
    """
    (project.path / project.write("train.sh", script)).chmod(0o755)
    patterns = r"['iter (?P<step>\d+): loss (?P<loss>[^,]+)', 'step (?P<step>\d+):.*val loss (?P<val>\S+)']"
    done = project.run("-l", "-n2", "--exec", "train.sh", f"hydra.launcher.metric_patterns={patterns}", "--", "a $b")
    assert "[rank 1] 1 of 2: a $b\n" in done.out
    assert "warning" not in done.err
    assert history(project) == [{"job": 0, "step": 1, "loss": 4.25}, {"job": 0, "step": 2, "loss": 0.01, "val": 3.5}]
    project.run("-l", "-n2", "--exec", "false", code=1)
    assert project.jobs()[0]["failure"]["kind"] == "exit"


@pytest.mark.parametrize("name", ["package", "package.train"])
def test_a_module_runs_as_under_python_m(project, name):
    for file in ("__main__", "train"):
        project.write(f"package/{file}.py", "import sys\nfrom . import VALUE\nprint(__name__, VALUE, *sys.argv[1:])")
    project.write("package/__init__.py", "VALUE = 7")
    assert project.run("-l", "--module", name, "+a=1", "--", "${a}").out == "[rank 0] __main__ 7 1\n"


@pytest.mark.parametrize("where", ["-l", "--debug"])
def test_one_rank_can_run_without_rank_variables(project, where):
    script = (
        "import os\nprint([k for k in os.environ if k.startswith(('RANK', 'LOCAL_', 'WORLD', 'MASTER', 'TORCHEL'))])"
    )
    done = project.run(where, "--script", project.write("s.py", script), "hydra.launcher.rank_variables=false")
    assert done.out.endswith("[]\n")


@pytest.mark.parametrize(
    ("args", "words"),
    [
        (["--module", "json.nothing"], "no such module"),
        (["--module", "xml"], "without a __main__.py"),
        (["--exec", "no-such-program"], "chmod +x"),
        (["hydra.launcher.metric_patterns='loss (.*)'"], "names no metric"),
        (["hydra.launcher.metric_patterns='(?P<a>'"], "not a regular expression"),
        (["hydra.launcher.metric_patterns='(?P<a>x{99999999999})'"], "not a regular expression"),
        (["+hydra.sweep.mode=999"], "in octal"),
        (["-n2", "hydra.launcher.rank_variables=false"], "Add -n 1"),
    ],
)
def test_refusals(project, args, words):
    assert words in project.refused("-l", "--dry-run", *args)
