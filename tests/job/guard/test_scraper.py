import json

import pytest

from orchestrate.job.guard import scraper

PATTERN = r"step (?P<step>\S+) loss (?P<loss>\S+)"


def scraped(folder, patterns, text):
    (folder / "rank0.out").write_text(text)
    (folder / "notes.txt").touch()
    scraper.Scraper(patterns, [folder / "rank0.out"], folder / "0.jsonl", 0).read(to_the_end=True)
    rows = map(json.loads, (folder / "0.jsonl").read_text().splitlines())
    return [(row["step"], row["metrics"]["loss"]) for row in rows], (folder / "notes.txt").read_text()


def test_numbers_are_read_as_they_were_meant_or_left_out_with_a_warning(tmp_path):
    lines = ["1,000 loss 1,234.5", "2k loss 1", "3k loss 1", "4 loss 0,500", f"5 loss {10**400}", "1,000,000 loss -2"]
    rows, notes = scraped(tmp_path, [PATTERN], "\n".join(f"step {line}" for line in lines))
    assert rows == [(1000, 1234.5), (5, float("inf")), (10**6, -2)]
    assert notes.count("\n") == 2
    assert "step has matched '2k'" in notes
    assert "loss has matched '0,500'" in notes


@pytest.mark.timeout(20)
def test_a_pattern_that_backtracks_is_named_and_costs_only_its_own_metrics(tmp_path, monkeypatch):
    monkeypatch.setattr(scraper, "_CPU_LIMIT_S", 0.05)
    rows, notes = scraped(tmp_path, [r"(?P<a>(\d+)+)x", PATTERN], f"{'1' * 60}\nstep 1 loss 2")
    assert rows == [(1, 2)]
    assert "(?P<a>" in notes
    assert "takes too long" in notes
