import random

import pytest
from harness import ROOT, stand_in_gpus

from orchestrate.launch import experiment
from orchestrate.util.errors import Refused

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
    lines = rng.sample(LINES, rng.randrange(len(LINES)))
    text = rng.choice(["", "\ufeff"])
    newline = rng.choice(["\n", "\r\n", "\r"])
    numbers = []
    for line in lines:
        text += "".join(rng.choices([newline, f"  # don't {newline}", f"\t{newline}"], k=rng.randrange(3)))
        numbers.append(text.count(newline) + 1)
        text += (
            rng.choice(["", "  ", "\t"])
            + line
            + rng.choice(["", " ", " # it's = so", "\t#x", " \\", " \\ # more"])
            + newline
        )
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
    with pytest.raises(Refused, match=r"^f\.txt:2: cannot read"):
        experiment.parse(f"ok=1\n{line}", "f.txt")


@pytest.mark.parametrize(
    ("content", "words"), [("a=1".encode("utf-16"), "UTF-8"), (b"#" * 2_000_000, "over 1 MB")], ids=["utf16", "huge"]
)
def test_a_file_that_is_no_experiment_is_refused(tmp_path, content, words):
    (tmp_path / "f").write_bytes(content)
    with pytest.raises(Refused, match=words):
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
    project.run("-l", "-c", "e.txt", "--app", project.app("return [cfg.cmd, cfg.ref]"))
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
    assert said.startswith("error: e.txt:3: ")
    assert words in said


@pytest.mark.long
def test_a_clusters_size_is_fitted_unless_typed(project):
    launch = ["-l", "--dry-run", "-c", ROOT / "conf/experiments/cluster_resnet.txt"]
    done = project.run(*launch, env=stand_in_gpus(3))
    assert "asks for 4 nodes x 8 rank(s)" in done.err
    assert "3 rank(s) on 3 GPU(s)" in done.out
    assert "tasks_per_node" in project.refused(*launch, "-n4", env=stand_in_gpus(3))
    assert "-g" in project.refused(*launch, "--nodes=2")


@pytest.mark.parametrize("value", ["run#3", "#ff0000", "http://x/a#b", "C#", "a=b#c"])
def test_a_hash_without_a_space_before_it_is_text(value):
    assert experiment.parse(f"+key={value} # a comment", "f")[0].override == f"+key='{value}'"


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("+a=3 b=5", "two overrides"),
        ("a=1,2\t+b.c=x", "two overrides"),
        ("a=x ~b", "two overrides"),
        ("color = #ff0000", "begins a comment"),
        ("note=\u201cfirst try\u201d", "left double quotation mark"),
        ("note=\u2018a=b\u2019", "left single quotation mark"),
        ("lr=1e\u22123", "U.2212, minus sign"),
        ("sizes=[1,\u00a02]", "no-break space"),
    ],
)
def test_a_line_that_would_be_misread_is_refused_with_its_cause(line, words):
    with pytest.raises(Refused, match=f"^f:1: .*{words}"):
        experiment.parse(line, "f")


@pytest.mark.parametrize("head", ["\ufeff", "\ufeff\r\n"])
def test_a_config_with_a_byte_order_mark_keeps_its_package(project, head):
    project.write("mine/extra/a.yaml", f"{head}# @package _global_\r\nseed: 7\r\n")
    assert "\nseed: 7\n" in project.run("-cd", "mine", "+extra=a", "--cfg", "job").out


@pytest.mark.parametrize(
    ("content", "how"),
    [
        (b"# caf\xe9\na: 1", ["--cfg", "job"]),
        ("a: 1".encode("utf-16"), ["-l", "--dry-run"]),
        (b"a: [1\nb: 2", ["--cfg", "job"]),
        (b"a: 1\na: 2", ["-l", "--dry-run"]),
        (b"a: ${b", ["--cfg", "job"]),
    ],
)
def test_a_config_that_cannot_be_read_is_named_in_one_line(project, content, how):
    (project.path / project.write("mine/extra/a.yaml", "")).write_bytes(content)
    (line,) = project.refused("-cd", "mine", "+extra=a", *how).splitlines()
    assert "mine/extra/a.yaml" in line


@pytest.mark.parametrize(
    ("line", "fix"),
    [
        ("+lr=0.1 -n 2", "hydra.launcher.tasks_per_node=2 on a line of its own"),
        ("model=cnn --nodes=2 -g \\", "hydra.launcher.nodes=2"),
        ("seed=0,1 --fp16", "'--fp16' is not an override"),
        ("data=digits -- --epochs 3", "on the command line"),
        ("-p gpu", "hydra.launcher.partition=gpu"),
    ],
)
def test_a_flag_in_a_file_is_refused(line, fix):
    with pytest.raises(Refused, match=f"file:1: .*{fix}"):
        experiment.parse(line, "file")


@pytest.mark.parametrize("line", ["+a='0.1 -n 2'", "+a=ls -la", "+a=3 - 2", "hydra.launcher.wrapper=taskset -c 0"])
def test_a_dash_within_a_text_is_no_flag(line):
    assert [each.override for each in experiment.parse(line, "file")] == [line]
