import random

import pytest
from harness import COLD, ROOT, stand_in_gpus

from orchestrate.cli import experiment
from orchestrate.errors import Refusal

LINES = [
    "+a=1,2",
    "~b",
    "db@backup=mysql",
    "list=[1, 2, 3]",
    "dict={a: 1, b: two}",
    "ref=${a}",
    "text='a # b, $(rm x) = c'",
    'other="it\'s #1"',
    "hydra.launcher.mem_gb=8",
]


@pytest.mark.parametrize("seed", range(100))
def test_a_file_as_people_save_it_reads_as_a_clean_one(tmp_path, seed):
    rng = random.Random(seed)
    lines, text = rng.sample(LINES, rng.randrange(len(LINES))), rng.choice(["", "\ufeff"])
    newline, numbers = rng.choice(["\n", "\r\n", "\r"]), []
    for line in lines:
        text += "".join(rng.choices([newline, f"  # don't {newline}", f"\t{newline}"], k=rng.randrange(3)))
        numbers.append(text.count(newline) + 1)
        text += rng.choice(["", "  ", "\t"]) + line + rng.choice(["", " ", " # it's = so", "#x"]) + newline
    (path := tmp_path / "file.txt").write_bytes((text.rstrip() if rng.random() < 0.5 else text).encode())
    assert [(each.override, each.origin) for each in experiment.read(path)] == [
        (line, f"{path}:{number}") for line, number in zip(lines, numbers, strict=True)
    ]


@pytest.mark.parametrize(
    ("line", "override"),
    [("url=http://x/?a=b", "url='http://x/?a=b'"), ("cmd=$(touch x)", "cmd='$(touch x)'"), ("lr = 0.1", "lr=0.1")],
)
def test_plain_text_needs_no_quotes(line, override):
    assert experiment.parse(line, "f")[0].override == override


@pytest.mark.parametrize("line", ["no value", "a=[1", "a='open", "a=(1"])
def test_a_bad_line_is_named(line):
    with pytest.raises(Refusal, match=r"^f\.txt:2: cannot read"):
        experiment.parse(f"ok=1\n{line}", "f.txt")


@pytest.mark.parametrize(
    ("content", "words"), [("a=1".encode("utf-16"), "UTF-8"), (b"#" * 2_000_000, "over 1 MB")], ids=["utf16", "huge"]
)
def test_a_file_that_is_no_experiment_is_refused(tmp_path, content, words):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(Refusal, match=words):
        experiment.read(tmp_path / "f")


def test_the_command_line_wins():
    lines = experiment.parse("+a=1,2\nb=1,2\nc=3\n+d=4", "f")
    assert experiment.merge(lines, ["a=5", "b=6", "~d"]) == (["c=3", "+a=5", "b=6"], {"c": "f:3"})


@pytest.mark.parametrize("name", sorted(path.name for path in (ROOT / "conf/experiments").iterdir()))
def test_the_examples_compose(project, name):
    assert "nothing was started" in project.run("-l", "--dry-run", "-c", ROOT / "conf/experiments" / name).out
    assert not (project.path / "outputs").exists()


def test_values_reach_the_job_and_never_a_shell(project):
    project.write("e.txt", "+cmd=$(touch pwned)\n+pairs={a: 'x=1,y', b: [1, 2]}\n+ref=${pairs.a}")
    project.run("-l", "-c", "e.txt", "--app", project.app("return [cfg.cmd, cfg.ref]"), COLD)
    assert project.jobs("e")[0]["result"] == ["$(touch pwned)", "x=1,y"]
    assert not (project.path / "pwned").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("optimizer.lrr=1", "Did you mean 'optimizer.lr'"),
        ("model=mlp,cnnn", "Did you mean 'cnn'"),
        ("task.epochs=many", "whole number"),
        ("hydra.launcher.nodes=0", "1 or more"),
    ],
)
def test_an_error_in_composing_names_the_line(project, line, words):
    said = project.refused("-l", "--dry-run", "-c", project.write("e.txt", f"seed=1\n\n{line}"))
    assert said.startswith("error: e.txt:3: ") and words in said


def test_a_clusters_size_is_fitted_unless_typed(project):
    launch = ["-l", "--dry-run", "-c", ROOT / "conf/experiments/cluster_resnet.txt"]
    done = project.run(*launch, env=stand_in_gpus(3))
    assert "asks for 4 nodes x 8 rank(s)" in done.err and "3 rank(s) on 3 GPU(s)" in done.out
    assert "tasks_per_node" in project.refused(*launch, "-n4", env=stand_in_gpus(3))
    assert "-g" in project.refused(*launch, "--nodes=2")
