"""The manual's pages do what they say."""

import dataclasses
import os
import re
import sys
from pathlib import Path

import pandas
import pytest
import torch
from harness import ROOT

from orchestrate.runs.settings import Settings


def play(project, page):
    """Save the page's files and run its commands. Return each block of commands, as it has ended."""
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    blocks = []
    for words, language, code in re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", (ROOT / "docs" / page).read_text()):
        if language == "sh":
            blocks.append(project.spawn("bash", "-ec", code, env=path).ends())
        else:
            project.write(re.search(r"Save this as `(.*?)`", words)[1], code)
    return blocks


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_week_of_research(project):
    grown, read, branched, searched, _ = play(project, "studies.md")
    week, (longer,), (check,) = (project.jobs(run) for run in ("runs/week", "runs/longer", "check"))
    assert "jobs 2-3 skipped, as completed" in grown.err
    assert "jobs 4-5 added" in grown.err
    assert [(job["state"], job["attempts"]) for job in week] == [("completed", 1)] * 6
    assert read.out.count("2 of 2") == 3
    assert (project.path / "week.png").stat().st_size > 10_000
    assert len(pandas.read_csv(project.path / "history.csv")) == 6 * 4

    assert "epoch 5/8" in branched.out
    assert "epoch 1/8" not in branched.out
    assert "task.epochs: 4 -> 8" in branched.out
    assert longer["parent"] == week[4]["dir"]
    assert check["result"] == torch.load(Path(longer["dir"], "checkpoints/best.pt"))["best"]

    trials = project.jobs("tune")
    best = max((job for job in trials if job["state"] == "completed"), key=lambda job: job["result"])
    assert len(trials) == 10
    assert {job["state"] for job in trials} <= {"completed", "pruned"}
    assert searched.err.endswith(f"  {' '.join(best['overrides'])}\n")
    assert [len(os.listdir(Path(job["dir"], "checkpoints"))) for job in week] == [2] * 6


@pytest.mark.slow
def test_the_first_sweep(project):
    lr, checkpoint = play(project, "start.md")[-1].out.split()
    assert lr == "0.03"
    assert Path(checkpoint).exists()
    assert project.jobs()[1]["result"] > 0.9


def test_every_launcher_key_is_listed():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/keys.md").read_text()))
    assert [key.name for key in dataclasses.fields(Settings) if key.name not in listed] == []


def test_every_source_that_the_architecture_page_names_is_there():
    named = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", (ROOT / "docs/architecture.md").read_text())
    assert len(named) > 50
    assert [name for name in named if not (ROOT / "orchestrate" / name).exists() and name != "tests/"] == []
