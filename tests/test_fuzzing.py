"""Seeded nonsense for the parsers that we wrote. Each gives the right answer or a clear refusal."""

import itertools
import json
import random
import shutil

import pytest
from harness import ROOT
from hydra.core.override_parser.overrides_parser import OverridesParser

import orchestrate
from orchestrate.cli import flags
from orchestrate.console.lines import LineSplitter
from orchestrate.launch import experiment
from orchestrate.runs import metrics
from orchestrate.util.errors import Refused

PIECES = [*"ab1+~=#,.:@/\\'\"[]{}()$ \t\n\x00\u2212\u201c\u00e9", "a=", "a=", "${", "$(", " #", "range(", "+a.b="]


def test_an_experiment_file_gives_overrides_that_hydra_reads_or_names_its_bad_line():
    rng = random.Random(0)
    read = 0
    for _ in range(1500):
        text = rng.choice(["", "a=", "+k="]) + "".join(rng.choices(PIECES, k=rng.randrange(8)))
        try:
            overrides = [line.override for line in experiment.parse(text, "f")]
        except Refused as refusal:
            assert str(refusal).startswith(tuple(f"f:{n + 1}: " for n in range(text.count("\n") + 1))), text
            continue
        OverridesParser.create().parse_overrides(overrides)
        assert [line.override for line in experiment.parse("\n".join(overrides), "f")] == overrides, text
        read += bool(overrides)
    assert read > 100


def test_job_ranges_name_just_their_jobs_or_are_refused(capsys):
    rng = random.Random(0)
    refused = 0
    for _ in range(300):
        spans = [(start := rng.randrange(30), start + rng.choice([0, 0, 1, 5])) for _ in range(rng.randint(1, 4))]
        text = ",".join(f"{start}-{end}" if end > start else str(start) for start, end in spans)
        expected = {number for start, end in spans for number in range(start, end + 1)}
        assert set(flags.parse(["resume", "--job", text]).job) == expected
        at = rng.randint(0, len(text))
        text = text[:at] + rng.choice(["-", ",", "--", "x", ".", "-9" * 2, "-" + "9" * 30]) + text[at:]
        try:
            flags.parse(["resume", f"--job={text}"])
        except SystemExit as refusal:
            refused += refusal.code == 2 and "--job" in capsys.readouterr().err
        else:
            assert all(part.replace("-", "", 1).isdecimal() for part in text.split(",")), text
    assert refused > 200


def test_no_record_that_is_cut_short_breaks_a_reader_or_completes_a_failed_job(tmp_path):
    run = shutil.copytree(ROOT / "tests/fixtures/run-format-1", tmp_path / "run")
    rng = random.Random(0)
    records = [path for path in sorted(run.rglob("*")) if path.is_file()]
    for path in records:
        whole = path.read_bytes()
        for size in {0, *(rng.randrange(len(whole) + 1) for _ in range(3))}:
            path.write_bytes(whole[:size] + rng.choice([b"", b"\0" * (len(whole) - size)]))  # A crash may leave zeros.
            try:
                opened = orchestrate.Run(run)
                first, second = (job.state for job in opened.jobs)
                assert first in ("completed", "unknown") and second in ("failed", "unknown"), (path, size)
                assert len(opened.table()) == 2
                assert isinstance(opened.metrics(), list)
            except Refused as refusal:
                assert path.name == "run.json"
                assert path.name in str(refusal)
        path.write_bytes(whole)


@pytest.mark.parametrize("seed", range(10))
def test_metrics_rows_that_are_cut_short_cost_only_themselves(tmp_path, seed):
    rng = random.Random(seed)
    lines = []
    expected = []
    for step in range(1500):
        line = json.dumps({"step": step, "metrics": {"loss": rng.random(), "note": rng.choice(['"', "]", "},{"])}})
        if rng.random() < 0.02:
            line = line[: rng.randrange(len(line))]
        else:
            expected.append((step, json.loads(line)["metrics"]["loss"]))
        lines.append(line + "\n")
    metrics.file_of(tmp_path, 0).write_text("".join(lines))
    assert list(metrics.points(tmp_path, "loss")) == expected


def test_output_reads_the_same_however_it_arrives():
    rng = random.Random(0)
    for _ in range(300):
        data = b"".join(rng.choices([b"a", b"bc", b" ", b"\n", b"\r", b"\r\n", "\u00e9".encode(), b"\xff"], k=30))
        cuts = [0, *sorted(rng.sample(range(len(data)), 6)), len(data)]
        at_once = LineSplitter()
        in_parts = LineSplitter()
        parts = [in_parts.feed(data[start:end]) for start, end in itertools.pairwise(cuts)]
        assert "".join(parts) + in_parts.close() == at_once.feed(data) + at_once.close(), (data, cuts)
