"""The real follower, in this process, on a run whose records a script writes as the clock goes on."""

import shutil

import pretend
import pytest

from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.console.stream import Replay
from orchestrate.runs import ledger, status
from orchestrate.runs.records import Failure, State, Verdict
from orchestrate.util.errors import Refused

CRASH = Failure(0, "exception", "rank 0 raised ValueError")


@pytest.fixture
def run(tmp_path):
    return pretend.new_run(tmp_path / "run")


@pytest.fixture
def clock():
    return pretend.ScriptedClock()


def follow(run, jobs, clock, **options):
    follower = Follower(run, jobs, Screen(), is_sweep=len(jobs) > 1, clock=clock, **options)
    follower.follow()
    return {number: verdict.state for number, verdict in follower.verdicts.items()}


def as_recorded(run, numbers):
    return list(status.read_all(run, numbers).values())


def test_each_attempt_is_shown_whole_and_in_order_however_quickly_they_follow(run, clock, capsys):
    def restarts(job, pause_s):
        for attempt in range(3):
            pretend.say(folder := pretend.begin(run, job), 0, f"begins {attempt}\n")
            yield from [pause_s] * bool(pause_s)
            pretend.say(folder, 0, f"ends {attempt}")
            if attempt < 2:
                pretend.end(folder, State.FAILED, failure=CRASH, again=True)
        pretend.end(folder, State.COMPLETED)

    jobs = pretend.submit(run, pretend.job(0), pretend.job(1))
    clock.play(restarts(jobs[0], 5))
    clock.at(7, lambda: clock.play(restarts(jobs[1], 0)))
    assert follow(run, jobs, clock, survey=as_recorded) == {0: State.COMPLETED, 1: State.COMPLETED}
    out, err = capsys.readouterr()
    for number in range(2):
        lines = [line.partition("] ")[2] for line in out.splitlines() if f"job {number} " in line]
        assert lines == [f"{word} {attempt}" for attempt in range(3) for word in ("begins", "ends")]
        assert err.count(f"job {number} restarts") == 2


@pytest.mark.parametrize(("history", "shown"), [(None, ["new"]), (Replay(None, False), ["old", "new"])])
def test_an_earlier_submission_never_ends_the_following_and_shows_only_as_history(run, clock, capsys, history, shown):
    pretend.say(old := pretend.begin(run, *pretend.submit(run, pretend.job(0))), 0, "old\n")
    pretend.end(old, State.FAILED, failure=CRASH)
    (job,) = pretend.submit(run, pretend.job(0))
    clock.at(30, lambda: pretend.say(pretend.begin(run, job), 0, "new\n"))
    clock.at(40, lambda: pretend.end(run.attempt(0, 1), State.COMPLETED))
    assert follow(run, [job], clock, survey=as_recorded, history=history) == {0: State.COMPLETED}
    assert capsys.readouterr().out.splitlines() == [f"[rank 0] {line}" for line in shown]


def test_a_job_that_dies_in_silence_is_found_by_surveys_that_grow_rare(run, clock, capsys):
    (job,) = pretend.submit(run, pretend.job(0, backend="slurm"))
    surveys = []
    pretend.say(pretend.begin(run, job), 0, "last words")

    def survey(run, numbers):
        surveys.append(clock.time)
        (found,) = as_recorded(run, numbers)
        return [status.ended(found, Verdict(State.FAILED, failure=CRASH)) if clock.time > 200 else found]

    assert follow(run, [job], clock, survey=survey) == {0: State.FAILED}
    assert clock.time < 232
    assert surveys[0] < 2
    assert len(surveys) < 20
    assert capsys.readouterr().out == "[rank 0] last words\n"


def test_why_a_job_waits_is_said_once_for_each_reason(run, clock, capsys):
    (job,) = pretend.submit(run, pretend.job(0))
    clock.at(1, lambda: run.waiting.write_text("no GPU"))
    clock.at(9, lambda: run.waiting.write_text("no core"))
    clock.at(20, lambda: ledger.end_own(run, job, status.CANCELLED))
    assert follow(run, [job], clock, survey=as_recorded) == {0: State.CANCELLED}
    assert capsys.readouterr().err == "no GPU\nno core\n"


def test_a_run_folder_that_goes_or_cannot_be_read_ends_the_following(run, clock, capsys):
    def refuses(*_):
        raise OSError("Stale file handle")

    jobs = pretend.submit(run, pretend.job(0))
    with pytest.raises(Refused, match=r"cannot follow .*Stale file handle"):
        follow(run, jobs, clock, survey=refuses)
    clock.at(10, lambda: shutil.rmtree(run.path))
    with pytest.raises(SystemExit):
        follow(run, jobs, clock, survey=as_recorded)
    assert "was moved or deleted" in capsys.readouterr().err
