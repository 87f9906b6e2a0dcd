"""`watch`, in a real terminal and without one."""

import json
import os
import shutil
import sys
import threading
from pathlib import Path

import pretend
import pytest
from harness import ROOT, stand_in_gpus, wait_for
from laptop import laptop_in
from made_runs import add_job, make_run
from terminal import DOWN, END, ENTER, Terminal

from orchestrate.backends import control
from orchestrate.console import last_lines
from orchestrate.console.watch import curves, layout
from orchestrate.console.watch.board import Board, Focus
from orchestrate.console.watch.selection import Runs
from orchestrate.console.watch.watched import WatchedRun
from orchestrate.runs import files
from orchestrate.runs.records import State

WATCH = [sys.executable, ROOT / "launch.py", "watch"]
COUNTS = """
    import time, orchestrate
    for step in range(1, 9001):
        print(f"step {step}/9000", flush=True)
        orchestrate.log(step=step, loss=1 / step)
        time.sleep(0.1)
"""


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    return tmp_path


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def text_of(picture, width=80, height=24):
    return "\n".join(line.plain for line in layout.screen(picture, width, height))


@pytest.mark.slow
def test_a_sweep_with_a_failed_a_running_a_stalled_and_a_waiting_job(project):
    sweep = ["+case=fails,trains,hangs,waits", "hydra.launcher.stall_report_s=2", "--", "${case}"]
    project.run("-l", "-n2", "--detach", "--script", project.copy("watched.py"), *sweep, env=stand_in_gpus(4))
    with Terminal(WATCH, project.path, project.env) as terminal:
        terminal.shows("1 failed, 1 running, 1 stalled, 1 pending", "left")
        assert "ValueError: a bad" in terminal.line_with("case=fails")
        assert "/3000" in terminal.line_with("case=trains")
        assert "rank 1" in terminal.line_with("case=hangs")
        terminal.shows("raised ValueError: a bad [/batch]", "[rank 1] [bold]hello[/bold] from 1", "── loss of jobs")

        terminal.press(DOWN + "m")
        terminal.shows("job 1 running on", "── accuracy of jobs")
        terminal.press("rr")
        terminal.shows("output of rank 1")
        assert "from 0" not in terminal.text

        terminal.press("n")
        terminal.shows("no progress for", "has not entered all_reduce #21", "threading.Event().wait()")
        terminal.press("s")
        terminal.shows("== rank 0", "main thread:")
        terminal.press("q")
        terminal.shows("job 2 stalled")

        terminal.press("c")
        terminal.shows("Cancel job 2")
        terminal.press("n")
        terminal.hides("Cancel job 2")
        assert not Path(project.jobs()[2]["logs"], "cancel.request").exists()
        terminal.press("cy")
        terminal.shows("1 failed, 2 running, 1 cancelled")

        terminal.resize(150, 40)
        terminal.shows("host", "progress")
        terminal.press("q")
        assert terminal.ends() == 0
    assert [job["state"] for job in project.jobs()] == ["failed", "running", "cancelled", "running"]
    project.run("cancel")


@pytest.mark.long
def test_a_long_table_scrolls_and_leaving_changes_nothing(here):
    run = make_run("many")
    for number in range(60):
        add_job(run, [f"+tag='[red]{number}\x1b[2J'"], [(0, {"loss": 1}), (1, {"loss": number})])
    add_job(run, ["+tag=last"], state="failed", detail="\n".join(f"line {n}" for n in range(40)))
    before = contents(here)
    with Terminal([*WATCH, "many"], here, os.environ) as terminal:
        terminal.shows("60 completed, 1 failed", r"+tag='[red]0\x1b[2J'")
        terminal.press(END)
        terminal.shows("> 60", "line 39", "more lines")
        terminal.press(ENTER)
        terminal.shows("line 12")
        terminal.press("\x03")
        assert terminal.ends() == 0
    with Terminal([*WATCH, "many"], here, os.environ) as terminal:
        terminal.shows("60 completed")
        terminal.process.terminate()
        assert terminal.ends() == 143
    assert contents(here) == before


def test_without_a_terminal_it_prints_tables_until_the_run_has_ended(project):
    project.run("-l", "--detach", "--script", project.write("counts.py", COUNTS))
    wait_for(lambda: project.jobs()[0]["progress"])
    watch = project.start("watch")
    watch.shows("1 running")
    project.run("cancel")
    assert "\x1b" not in watch.ends().out
    assert "1 cancelled" in watch.out
    assert "/9000" in watch.out


def test_without_a_name_it_shows_the_live_runs_as_they_come(here, monkeypatch):
    add_job(make_run("over"), [])
    runs = Runs([])
    runs.refresh()
    assert [each.name for each in runs.watched] == ["over"]  # No run is live, so this is the latest.

    for name in ("first", "second"):
        run = pretend.new_run(here / "outputs" / name / "now")
        pretend.begin(run, *pretend.submit(run, pretend.job(0)))
    runs = Runs([])
    runs.refresh(patience_s=60)
    assert {each.run.path.parent.name for each in runs.watched} == {"first", "second"}


def test_only_what_has_changed_is_read_and_slurm_is_asked_once(here, monkeypatch):
    run = pretend.new_run(here / "run")
    jobs = pretend.submit(run, *(pretend.job(number, backend="slurm") for number in range(200)))
    folders = [pretend.begin(run, job) for job in jobs[:100]]
    surveys = []
    monkeypatch.setattr(control, "survey", lambda *arguments: surveys.append(arguments) or [])
    runs = Runs([run])
    runs.refresh(patience_s=60)
    board = Board(runs)
    focus = Focus(board.read(Focus()).keys[0], rows=5, lines=5)
    board.read(focus)

    opened = []
    read_bytes = files.read_bytes
    monkeypatch.setattr(files, "read_bytes", lambda path, *more: opened.append(Path(path)) or read_bytes(path, *more))
    for _ in range(10):
        board.read(focus)
    assert set(opened) == {run.record}

    pretend.end(folders[70], State.COMPLETED)
    pretend.say(folders[0], 0, "news\n")
    for _ in range(10):
        picture = board.read(focus)
    assert "99 running, 1 completed, 100 pending" in picture.headline
    assert picture.output == [("rank 0", "news")]
    assert {path.parent for path in opened} - {run.meta, run.submissions_folder} == {folders[0].path, folders[70].path}
    assert len(surveys) == 1


def test_a_dead_job_and_a_deleted_run_are_said_to_be(here):
    run = pretend.new_run(here / "run")
    pretend.submit(run, pretend.job(0))  # No process is to start it.
    watched = WatchedRun(run, threading.Event())
    watched.refresh(patience_s=60)
    assert watched.row(0)["note"] == "its launcher ended before it started"
    assert run.attempt_names() == []
    shutil.rmtree(run.path)
    watched.refresh()
    assert watched.note == "the run folder was moved or deleted"


@pytest.mark.parametrize(("width", "height"), [(80, 24), (200, 60), (40, 10), (5, 2)])
def test_any_screen_is_filled_and_no_more(here, width, height):
    run = make_run("odd")
    add_job(run, ["+名前=" + "長" * 90], [(0, {"loss": 1e308, "x" * 90: "text"}), (1, {"loss": -1e308})])
    add_job(run, ["+b=1"], [(5, {"loss": 2})], "failed")
    add_job(run, ["+b=2"], [("text", {"loss": float("nan")})])
    board = Board(Runs([run]))
    for key in board.read(Focus()).keys:
        lines = layout.screen(board.read(Focus(key, rows=3, lines=height)), width, height)
        assert len(lines) == height
        assert max(line.cell_len for line in lines) <= max(width, 80)


def test_a_curve_follows_a_resume_and_a_second_fit_and_keeps_its_spikes(tmp_path):
    curve = curves.Curve(tmp_path, "loss")

    def log(pairs, **source):
        with (tmp_path / "0.jsonl").open("a") as file:
            file.writelines(json.dumps({"step": step, "metrics": {"loss": y}, **source}) + "\n" for step, y in pairs)
        curve.read_on()
        while curve.is_behind:
            curve.read_on()
        return curve.points

    assert log([(1, 5), (2, 4), (3, 9)]) == [(1, 5), (2, 4), (3, 9)]
    assert log([(2, 3)], attempt=1) == [(1, 5), (2, 3)]
    assert log([(1, 7)], attempt=1, fit=1) == [(1, 5), (2, 3), (3, 7)]
    points = log([(step, 99 if step == 12_345 else 1) for step in range(2, 40_000)], attempt=1, fit=1)
    assert len(points) <= 2000
    assert (12_347, 99) in points


def test_the_last_lines_of_all_ranks_and_streams_are_in_the_order_of_time(here):
    run = pretend.new_run(here / "run")
    (job,) = pretend.submit(run, pretend.job(0, ranks=2))
    folder = pretend.begin(run, job)
    pretend.say(folder, 0, "one\r\nfour\n")
    pretend.say(folder, 0, "two\n\r10%\r20%", "err")
    pretend.say(folder, 0, "1.0 5 0\n2.0 5 4\n4.0 10 4\n", "times")
    pretend.say(folder, 1, "three\n")
    pretend.say(folder, 1, "3.0 6 0\n", "times")
    lines = last_lines.read(last_lines.writers(job, folder, 2), folder.names(), 9)
    assert [text for _, text in lines] == ["one", "two", "three", "four", "20%"]


@pytest.mark.long
def test_it_runs_on_the_host_for_a_laptop(tmp_path):
    with laptop_in(tmp_path) as laptop:
        laptop.launch("--detach", "--script", laptop.write("counts.py", COUNTS), "+n=1,2")
        for words in ([], ["--on", "box"], ["counts"]):
            with Terminal([*WATCH, *words], laptop.path, laptop.env) as terminal:
                terminal.shows("2 running", "/9000", "└ step", "[rank 0] step")
                terminal.press(ENTER)
                terminal.shows("attempts: 1")
                terminal.press("q")
                terminal.resize(150, 40)
                terminal.until(lambda: "q quit" in terminal.screen.display[39], "the new size")
                terminal.press("q")
                assert terminal.ends() == 0

        with Terminal(WATCH, laptop.path, laptop.env) as terminal:
            terminal.shows("2 running")
            terminal.press("jcy")
            terminal.shows("1 running, 1 cancelled")
            terminal.press("\x03")
            terminal.ends()
        with Terminal(WATCH, laptop.path, laptop.env) as terminal:
            terminal.shows("1 running")
            laptop.host.cut()
            assert terminal.ends() == 255

        plain = laptop.start("watch")
        plain.shows("1 running")
        assert json.loads(laptop.run("wait", "--timeout=1", "--json", code=124).out)["jobs"][0]["progress"]["step"]
        laptop.run("cancel")
        assert "2 cancelled" in plain.ends().out
