"""A job's step, rate and time left."""

import io
import sys
import textwrap

import pytest
from harness import stand_in_gpus, wait_for
from tqdm import tqdm

from orchestrate.job.guard import bar_loops
from orchestrate.job.guard.bars import Bars, Span
from orchestrate.job.guard.pace import Pace
from orchestrate.util.stacks import Frame


def pace_of(points):
    pace = Pace()
    for step, time in points:
        pace.add(step, time)
    return pace


def test_a_slow_first_step_is_no_part_of_the_rate():
    assert pace_of([(0, 0), (1, 60)]).steps_per_s(1000) is None
    assert pace_of([(0, 0), (3, 62)]).steps_per_s(1000) is None
    assert pace_of([(0, 0), (1, 60), (3, 62)]).steps_per_s(1000) == 1
    assert pace_of([(0, 0), (1, 50)]).steps_per_s(10) == 1 / 50


def test_the_rate_of_a_long_job_has_its_validations_and_forgets_its_warm_up():
    """Each hundred steps take 100 s, and a validation 25 s. The first hundred take ten times as long."""
    times = [10 * min(step, 100) + max(0, step - 100) + 25 * (step // 100) for step in range(50_000)]
    assert pace_of(enumerate(times)).steps_per_s(None) == pytest.approx(0.8, rel=0.01)


def test_a_step_that_goes_back_begins_anew():
    assert pace_of([(0, 0), (50, 1), (100, 2), (0, 9), (1, 10), (2, 11)]).steps_per_s(None) == 1


def seen_in(program):
    """Run a program whose `bar` is a real tqdm, and return the best bar at each of its calls of `look`."""
    output = io.StringIO()
    bars = Bars(lambda: Span.UNKNOWN)
    seen = []

    def look():
        bars.read([(len(seen), output.getvalue())])
        output.seek(0)
        output.truncate()
        best = bars.best()
        seen.append(best and (best.steps_seen, best.length if best.counts_the_job else None))

    def bar(*arguments, **options):
        return tqdm(*arguments, file=output, mininterval=0, miniters=1, **options)

    exec(textwrap.dedent(program), {"bar": bar, "look": look, "say": lambda text: print(text, file=output)})
    return seen


@pytest.mark.parametrize(
    ("program", "wanted"),
    [
        ("for _ in bar(range(3), ascii=True, colour='red'): look()", [(0, 3), (1, 3), (2, 3)]),
        ("for _ in bar(range(5, 7), initial=5, total=7, ncols=0): look()", [(5, 7), (6, 7)]),
        ("for _ in bar(iter(iter('ab').__next__, None)): look()", [(0, None), (1, None)]),
        ("for _ in bar(range(2)):\n for _ in bar(range(2)): look()", [(0, 2), (0, 2), (1, 2), (1, 2)]),
        ("for _ in bar(range(2)):\n for _ in bar(range(9), leave=False): pass\n look()", [(0, 2), (1, 2)]),
        ("for e in 1, 2:\n for _ in bar(range(2), f'Epoch {e}'): look()", [(n, None) for n in range(4)]),
        ("for _ in bar(range(2), 'Downloading'): look()\nfor _ in bar('a', unit=' examples'): look()", [None] * 3),
        ("for n in 1, 2: say(f'Iter [{n}/8] loss 1/2'); say('eval step 1/3'); look()", [(1, 8), (2, 8)]),
        ("for n in 1, 2, 3: say(f'epoch {n // 3} step {n}/8'); look()", [(1, None), (2, None), (3, 8)]),
        ("say('accuracy 3/4 on 2024/01/02, substep 1/2, step 9/2'); look()", [None]),
    ],
)
def test_which_bar_is_the_jobs(program, wanted):
    assert seen_in(program) == wanted


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("for x in tqdm(data):\n HERE", Span.JOB),
        ("for e in trange(9):\n for x in tqdm(data):\n  HERE", Span.JOB),
        ("bar = tqdm(total=9)\nwhile True:\n for x in data:\n  HERE", Span.JOB),
        ("with tqdm.tqdm(total=9) as bar:\n for e in es:\n  CALL\ndef f():\n HERE", Span.JOB),
        ("for e in es:\n for i, x in enumerate(tqdm(data)):\n  HERE", Span.EPOCH),
        ("for x in tqdm(files): pass\nfor e in es:\n bar = tqdm(data)\n for x in bar:\n  HERE", Span.EPOCH),
        ("def f():\n for x in tqdm(data):\n  HERE\nfor e in es:\n CALL", Span.EPOCH),
        ("for x in data:\n HERE", Span.UNKNOWN),
    ],
)
def test_the_source_tells_the_bar_of_an_epoch_from_that_of_a_job(tmp_path, source, wanted):
    (tmp_path / "train.py").write_text(source)
    lines = {text.strip(): number for number, text in enumerate(source.split("\n"), 1)}
    stack = [Frame(str(tmp_path / "train.py"), lines[word], "") for word in ("CALL", "HERE") if word in lines]
    assert bar_loops.span_of_bar(stack) is wanted


def steps_and_totals(project):
    return {
        case: job["progress"] and (job["progress"]["step"], job["progress"]["total"])
        for case, job in project.cases().items()
    }


def test_plain_programs_show_their_progress_unchanged(project):
    project.write(
        "train.py",
        """
        import os, sys, time
        from tqdm import tqdm, trange
        import orchestrate

        def work(step):
            time.sleep(0.05)
            while step == 30 and not os.path.exists("go"):
                time.sleep(0.05)

        if sys.argv[1] == "bar":
            for step in trange(40, mininterval=0):
                work(step)
        elif sys.argv[1] == "epochs":
            for epoch in range(2):
                for step in tqdm(range(20), mininterval=0, desc=f"Epoch {epoch + 1}/2"):
                    work(20 * epoch + step)
        elif sys.argv[1] == "logs":
            for step in range(40):
                orchestrate.log(step=step, loss=1)
                work(step)
        else:
            work(30)
        """,
    )
    sweep = ["+case=bar,epochs,logs,silent", "--", "${case}"]
    launch = project.start("-l", "-n1", "--script", "train.py", *sweep, env=stand_in_gpus(4))
    launch.shows(": rank 0 on", 4)
    wanted = {"bar": (30, 40), "epochs": (30, 40), "logs": (30, None), "silent": None}
    wait_for(lambda: steps_and_totals(project) == wanted, "the thirtieth step")
    cases = project.cases()
    assert cases["bar"]["progress"]["seconds_left"] is not None
    assert cases["logs"]["progress"]["steps_per_s"] > 0
    assert cases["logs"]["progress"]["seconds_left"] is None
    assert [len(job["hosts"]) for job in cases.values()] == [1] * 4
    assert "30/40" in project.run("status").out
    project.write("go", "")
    launch.ends()
    assert project.cases()["bar"]["progress"] == {"step": 40, "total": 40, "steps_per_s": None, "seconds_left": None}


@pytest.mark.long
def test_a_bar_is_read_from_a_program_that_a_shell_has_started(project):
    project.write("run.sh", f"#!/bin/sh\n{sys.executable} -c 'import tqdm; list(tqdm.trange(7))'")
    (project.path / "run.sh").chmod(0o755)
    project.run("-l", "--exec", "./run.sh", "hydra.launcher.stderr_to_stdout=true")
    assert project.jobs()[0]["progress"]["total"] == 7


@pytest.mark.long
def test_the_frameworks_and_the_loader_count_their_steps_also_after_a_resume(project):
    wanted = {
        "accumulates": (12, 12),
        "max_steps": (11, 11),
        "two_optimizers": (20, 20),
        "stream": (20, None),
        "trainer": (20, 20),
        "loader": (20, None),
        "should_stop": (20, None),
    }
    sweep = [f"+case={','.join(wanted)}", "--", "${case}", "${job_dir}"]
    launch = project.start("-l", "-n1", "--script", project.copy("counted.py"), *sweep, env=stand_in_gpus(7))
    launch.shows("at the gate", 7)
    totals = [total for _, total in wanted.values()]
    wait_for(lambda: [each[1] if each else 0 for each in steps_and_totals(project).values()] == totals, "the totals")
    project.run("cancel")
    launch.ends(1)
    project.write("go", "")
    project.run("resume", env=stand_in_gpus(7))
    assert steps_and_totals(project) == wanted
    for job in (0, 4, 5):
        project.run("plot", "--x", "epoch", "--job", job, "-m", "loss", "-o", "epochs.svg")
