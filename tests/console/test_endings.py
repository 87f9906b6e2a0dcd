import pretend

from orchestrate.console import endings
from orchestrate.job.messages import Sample
from orchestrate.job.supervisor.stall_report import diagnose
from orchestrate.runs import verdicts
from orchestrate.runs.records import Exit, Outcome, Placement
from orchestrate.runs.verdicts import RankEnd


def raised(rank, host, error):
    ends = [RankEnd(other) for other in range(rank)]
    return verdicts.judge([*ends, RankEnd(rank, Placement(host, [], 0), Outcome(1, error), Exit(1, 1))], None)


def hung(rank, line):
    found = diagnose({rank: Sample(where=line), 1 - rank: Sample(joining=True)}, {0: "a", 1: "b"})
    return verdicts.judge([RankEnd(0), RankEnd(1)], None, found)


def test_failures_that_differ_only_in_their_rank_and_host_are_reported_once(tmp_path):
    found = [raised(0, "a", "OSError"), raised(1, "b (spare)", "OSError"), raised(0, "a", "KeyError")]
    found += [hung(0, "a.py:1"), hung(1, "a.py:1"), hung(1, "a.py:2")]
    jobs = [pretend.job(number) for number in range(len(found))]
    texts = [text for text, _ in endings.summary(pretend.new_run(tmp_path), jobs, dict(enumerate(found)), True)]
    assert [text.split()[1] for text in texts] == ["0", "2", "3", "5"]
    assert "job 1 failed in the same way" in texts[0]
    assert "job 4 failed in the same way" in texts[2]
