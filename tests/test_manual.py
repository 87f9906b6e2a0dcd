"""The manual's pages do what they say."""

import os
import re
import runpy
import sys
from pathlib import Path

import manual
import pandas
import pytest
import torch
from harness import ROOT

GUIDES = sorted(path for part in ("getting-started", "guides") for path in (ROOT / "docs" / part).glob("*.md"))
PAGES = ["README.md", *(str(path.relative_to(ROOT)) for path in GUIDES)]


@pytest.mark.slow
@pytest.mark.timeout(600)
@pytest.mark.parametrize("page", [page for page in PAGES if page not in manual.FOR_SLURM])
def test_a_page_prints_what_it_shows(project, page):
    assert manual.play(manual.with_examples(project), page)


@pytest.mark.parametrize(
    ("shown", "printed", "missing"),
    [
        ("job 0 completed: 0.966", "job 0 completed: 0.971", []),
        ("job 0 completed: 0.966", "job 1 completed: 0.966", ["job 0 completed: DECIMAL"]),
        ("rank 1 ... waits\nrank 1 ... waits", "rank 1 (a) waits", ["rank 1 ... waits"]),
        ("in /home/me/project/a.py", "in /else/a.py", ["in FOLDER/a.py"]),
    ],
)
def test_a_line_that_was_not_printed_is_noticed(shown, printed, missing):
    assert manual.missing_lines(shown, printed, "/tmp/here") == missing


def test_the_tutorial_and_the_guides_are_read_in_45_minutes():
    assert sum(len(path.read_text().split()) for path in GUIDES) < 45 * 200


def test_the_reference_is_what_the_source_gives():
    for page, make in runpy.run_path(str(ROOT / "docs/make_reference.py"))["PAGES"].items():
        assert (ROOT / "docs/reference" / page).read_text() == make(), "run `make reference`"


def run_examples(project, page):
    """Save a concept page's files and run its commands. Return each block of commands, as it has ended."""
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
    grown, read, branched, searched, _ = run_examples(project, "concepts/studies.md")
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


def test_every_source_that_the_architecture_page_names_is_there():
    named = re.findall(r"`((?:\w+/)+(?:\w+\.py)?)`", (ROOT / "docs/reference/architecture.md").read_text())
    assert len(named) > 50
    assert [name for name in named if not (ROOT / "orchestrate" / name).exists() and name != "tests/"] == []
