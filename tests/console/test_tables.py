"""Tables and curves, against what pandas computes from `metrics --csv`."""

import io
import itertools
import json
import math
import random
import sys

import numpy as np
import pandas
import pytest
from harness import ROOT
from made_runs import add_job, add_launch, make_run, subcommand
from matplotlib.figure import Figure
from variants import long

from orchestrate.console import paper
from orchestrate.runs import files, find
from orchestrate.runs.records import State, Verdict
from orchestrate.util.errors import Refused

METRICS = ["val_loss", "test_acc", "reward"]


@pytest.fixture(autouse=True)
def empty_project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.setenv("COLUMNS", "200")


@pytest.fixture
def drawn(monkeypatch):
    """The axes of each figure that is saved."""
    found = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: found.append(figure.axes[0]))
    return found


def generated(seed):
    """Make a run in which each job logs at steps of its own, and return its completed jobs' history."""
    rng = random.Random(seed)
    run = make_run("made")
    failed = []
    for number, (lr, fold, each) in enumerate(itertools.product((0.1, 0.2), (0, 1), range(3))):
        history = [(s, {"reward": rng.gauss(s, 30)}) for s in rng.sample(range(200), rng.randint(20, 40))]
        history += [(s, {"val_loss": rng.randint(1, 6), "test_acc": rng.random()}) for s in rng.sample(range(200), 8)]
        failed += [number] * (each == 0 and rng.random() < 0.4)
        overrides = [f"+lr={lr}", f"+fold={fold}", f"+seed={each}"]
        add_job(run, overrides, sorted(history, key=lambda row: row[0]), "failed" if number in failed else "completed")
    frame = pandas.read_csv(io.StringIO(subcommand("metrics", "--csv")))
    return frame[~frame.job.isin(failed)]


REFERENCES = {
    "last": lambda job: job[METRICS].ffill().iloc[-1],
    "max": lambda job: job[METRICS].max(),
    "min": lambda job: job[METRICS].min(),
    "val_loss:min": lambda job: job.loc[job.val_loss.idxmin(), METRICS],
    "test_acc:max": lambda job: job.loc[job.test_acc.idxmax(), METRICS],
    "mean:5": lambda job: job[METRICS].apply(lambda column: column.dropna().tail(5).mean()),
}


@pytest.mark.parametrize("seed", [0, *long(1)])
def test_every_table_is_what_pandas_computes(seed):
    history = generated(seed)
    for at, reference in REFERENCES.items():
        jobs = history.groupby(["lr", "fold", "seed"]).apply(reference).astype(float)
        ours = pandas.read_csv(io.StringIO(subcommand("status", "--csv", "--at", at, "--state=completed")))
        np.testing.assert_allclose(ours[METRICS], jobs[METRICS])
        for flags, keys in [(["--group"], ["lr", "fold"]), (["--group=seed", "--group=fold"], ["lr"])]:
            ours = pandas.read_csv(io.StringIO(subcommand("status", "--csv", "--at", at, *flags)))
            for name in METRICS:
                groups = jobs[name].groupby(keys)
                is_whole = groups.count() == groups.size()
                for column, wanted in ((name, groups.mean()), (f"{name}.deviation", groups.std())):
                    np.testing.assert_allclose(ours.get(column, math.nan), wanted.where(is_whole), atol=1e-12)
    assert subcommand("status", "--group=seed,fold") == subcommand("status", "--group=seed", "--group=fold")


@pytest.mark.parametrize(
    ("flags", "smooth"),
    [
        ([], lambda job: job),
        (["--smooth", "made"], lambda job: job.ewm(alpha=0.1).mean()),
        (["--smooth=4"], lambda job: job.rolling(4, min_periods=1).mean()),
    ],
)
def test_every_grouped_curve_is_what_pandas_computes(drawn, flags, smooth):
    history = generated(len(flags)).dropna(subset="reward")
    subcommand("plot", "--group=seed,fold", "-m", "reward", *flags)
    for (_, group), line, band in zip(history.groupby("lr"), drawn[0].lines, drawn[0].collections, strict=True):
        jobs = {number: smooth(job.set_index("step").reward) for number, job in group.groupby("job")}
        wide = pandas.DataFrame(jobs).sort_index().interpolate("index", limit_area="inside").dropna()
        np.testing.assert_allclose(line.get_xydata(), np.column_stack([wide.index, wide.mean(axis=1)]))
        bounds = pandas.DataFrame(band.get_paths()[0].vertices).groupby(0)[1]
        np.testing.assert_allclose((bounds.max() - bounds.min()) / 2, wide.std(axis=1))


def test_seeds_that_log_at_different_steps_make_a_level_line(drawn, capsys):
    run = make_run("seeds")
    for seed in range(3):
        add_job(run, [f"+seed={seed}"], [(step, {"reward": 50 * seed}) for step in range(seed, 60, 3)])
    add_job(run, ["+seed=3"], [(0, {"reward": 999})], "failed")
    subcommand("plot", "--group")
    (line,) = drawn[0].lines
    assert set(line.get_ydata()) == {50}
    assert "3 of 4 jobs" in line.get_label()
    assert "leaves out 1 failed job" in capsys.readouterr().err
    add_job(run, ["+seed=4"], [(step, {"reward": 50}) for step in range(10)])
    subcommand("plot", "--group")
    assert "only from step 2 to 9" in capsys.readouterr().err


def test_a_row_says_what_it_mixes_and_leaves_out():
    run = make_run("edited")
    for lr, state in (("1e-3", "completed"), ("0.1", "completed"), ("0.2", "completed"), ("0.2", "failed")):
        add_job(run, [f"+lr={lr}", f"+seed={state}"], [(1, {"loss": 1})], state)
    add_launch(run)
    add_job(run, ["+lr=0.1", "+seed=1"], [(1, {"loss": 185})])
    add_launch(run, checksum="1")
    add_job(run, ["+lr=0.001", "+seed=1"], [(1, {"loss": 2})])
    notes = [group["note"] for group in json.loads(subcommand("status", "--group", "--json"))["groups"]]
    assert notes == ["mixes code versions (train.py)", None, "leaves out 1 failed job"]
    for flags in ([], ["--csv"], ["--markdown"], ["--latex"]):
        said = subcommand("status", "--group", *flags)
        assert notes[0] in said
        assert notes[2] in said
    assert subcommand("status", "--group", "--latex").endswith(f"% row 3: {notes[2]}\n")
    assert "93.0 ± 130" in subcommand("status", "--group")


def test_a_table_for_a_paper_keeps_text_as_text_and_has_the_best_in_bold(capsys):
    run = make_run("paper")
    for note, base in (("'[a] & b_c | *50%*'", 1), ("d", 2)):
        for seed in range(2):
            values = {"val_loss": base + seed / 10, "val_acc": base / 4, "odd": 1000 * base + 180 * seed}
            add_job(run, [f"+note={note}", f"+seed={seed}"], [(1, values)])
    assert subcommand("status", "--group", "--markdown").splitlines() == [
        "| note | n | val_loss ↓ | val_acc ↑ | odd |",
        "| --- | --: | --: | --: | --: |",
        r"| \[a\] & b_c \| \*50%\* | 2 | **1.050 ± 0.071** | 0.25 ± 0 | 1090 ± 127 |".replace("&", r"\&"),
        "| d | 2 | 2.050 ± 0.071 | **0.5 ± 0** | 2090 ± 127 |",
    ]
    assert "nothing is bold under odd" in capsys.readouterr().err
    assert subcommand("status", "--group", "--latex", "--metrics=odd:max,val_loss:max").splitlines()[2:6] == [
        r"note & n & odd $\uparrow$ & val\_loss $\uparrow$ \\",
        r"\hline",
        r"{[}a] \& b\_c \textbar{} {*}50\%{*} & 2 & 1090 $\pm$ 127 & 1.050 $\pm$ 0.071 \\",
        r"d & 2 & \textbf{2090 $\pm$ 127} & \textbf{2.050 $\pm$ 0.071} \\",
    ]


def bold_rows(*flags):
    return [
        number
        for number, line in enumerate(subcommand("status", "--markdown", *flags).splitlines()[2:])
        if "**" in line
    ]


@pytest.mark.parametrize(
    "name", ["neg_mean_squared_error", "brier_score", "score", "neg_loss", "accuracy_drop", "-loss", "loss_scale"]
)
def test_no_direction_is_guessed_from_a_part_of_a_name_or_from_the_point_that_is_shown(name):
    run = make_run("names")
    for value in (1, 2):
        add_job(run, [f"+n={value}"], [(0, {name: value})])
    assert bold_rows() == []
    assert bold_rows("--at=max") == []
    assert bold_rows(f"--metrics={name}:max") == [1]
    assert bold_rows(f"--at={name}:min") == [0]


def test_a_known_name_has_its_direction_on_any_split():
    aims = map(paper.aim_by_name, ["Loss/train", "eval_loss", "train_loss_epoch", "val/acc", "test_F1"])
    assert list(aims) == ["min", "min", "min", "max", "max"]


@pytest.mark.parametrize(("end", "state"), [(math.nan, "completed"), (math.inf, "completed"), (math.nan, "failed")])
def test_a_setting_that_diverged_is_never_bold(end, state):
    run = make_run("diverged")
    for seed in range(2):
        add_job(run, ["+lr=0.1", f"+seed={seed}"], [(0, {"loss": 3, "acc": 0.5, "unused": math.nan})])
    add_job(run, ["+lr=1", "+seed=0"], [(0, {"loss": 2, "acc": 0.6})])
    add_job(run, ["+lr=1", "+seed=1"], [(0, {"loss": 1, "acc": 0.9}), (1, {"loss": end})], state)
    for at in ("min", "last", "loss:min"):
        assert bold_rows("--group", f"--at={at}") == [0]
        assert bold_rows(f"--at={at}") == [2]
        assert "diverged" in subcommand("status", "--markdown", "--group", f"--at={at}").splitlines()[-1]


@pytest.mark.parametrize("grouping", [[], ["--group"]])
@pytest.mark.parametrize("style", ["--markdown", "--latex", "--csv"])
def test_every_table_has_the_warnings_of_every_attempt(style, grouping):
    run = make_run("warned")
    add_job(run, ["+seed=0"], [(0, {"loss": 1})], warnings=["the last is amiss"])
    add_job(run, ["+seed=1"], [(0, {"loss": 1})], "stopped", warnings=["the first is amiss"], again=True)
    files.create_folder(run.attempt(1, 1).path, {"verdict.json": Verdict(State.COMPLETED)})
    said = subcommand("status", style, *grouping)
    assert "the last is amiss" in said
    assert "in attempt 0, the first is amiss" in said


def test_jobs_that_share_a_folder_say_so_in_the_table_and_beside_their_history(project):
    script = project.write("s.py", "import orchestrate\norchestrate.log(loss=1)")
    project.run("-l", "--script", script, "+n=0,1", "hydra.sweep.subdir=one")
    assert project.run("status", "--csv").out.count("shares its folder") == 2
    assert "jobs 0-1: it shares its folder" in project.run("metrics").err


@pytest.mark.parametrize(
    ("value", "deviation", "text"),
    [
        (0.91234, 0.00996, "0.912 ± 0.010"),
        (-3.2e-7, 4.4e-8, "(-3.20 ± 0.44)e-7"),
        (1.5e12, 2.5e10, "(1.500 ± 0.025)e12"),
        (1, 1e-17, "1.0000000 ± 0.0000000"),
        (1200, None, "1200"),
        (0, 0, "0 ± 0"),
    ],
)
def test_a_mean_has_the_digits_that_its_deviation_allows(value, deviation, text):
    assert paper._number(paper.MARKDOWN, value, deviation) == text


def test_equal_warnings_are_reported_once_and_whole_and_filters_find_the_failures():
    run = make_run("noisy")
    warning = "something is amiss. " * 15 + "Set this key."
    for number in range(60):
        add_job(run, [f"+n={number}"], state="failed" if number % 20 == 5 else "completed", warnings=[warning])
    said = subcommand("status")
    assert said.count("Set this key.") == 1
    assert f"warning: jobs 0-59: {warning}" in said
    assert said.count("raised") == 3
    for flags, numbers in ((["--state=failed"], [5, 25, 45]), (["--job=4-6", "--state=completed"], [4, 6])):
        assert [job["number"] for job in json.loads(subcommand("status", "--json", *flags))["jobs"]] == numbers
    assert subcommand("status", "--state=running", "--group").endswith("57 completed, 3 failed\n")
    for flag, refusal in (("--job=60", "no job 60"), ("--at=mean:0", "mean:N"), ("--at=best", "METRIC:min")):
        with pytest.raises(Refused, match=refusal):
            subcommand("status", flag)


def test_a_repeated_flag_keeps_its_last_value_and_says_so(capsys):
    add_job(make_run("twice"), [], [(1, {"loss": 1}), (2, {"loss": 2})])
    assert "1 @ 1" in subcommand("status", "--at=min", "--at=min")
    assert not capsys.readouterr().err
    assert "2 @ 2" in subcommand("status", "--at=min", "--at=max")
    assert capsys.readouterr().err == "warning: --at is given more than once, so 'max' counts and 'min' does not\n"


def test_list_filters_and_shows_commands_and_names_work_from_a_subfolder(tmp_path, monkeypatch):
    add_job(make_run("pre", ["-l", "+note=a b"]), [])
    tuned = make_run("tuned")
    add_job(tuned, [])
    add_job(tuned, [], state="failed")
    (tmp_path / "src/other/.git").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "src")
    assert "-l '+note=a b'" in subcommand("list")
    for words, names in ((["pr"], ["pre"]), (["t*d"], ["tuned"]), (["--state=failed"], ["tuned"]), (["x"], [])):
        assert [run["name"] for run in json.loads(subcommand("list", "--json", *words))] == names
    assert [find.job_in(word)[1].number for word in ("tuned/1", "pre")] == [1, 0]
    for word, refusal in (("tuned/2", "has no job 2"), ("tuned", "as in tuned/0"), ("tunde/0", "not a job's folder")):
        with pytest.raises(Refused, match=refusal):
            find.job_in(word)
    monkeypatch.chdir("other")
    assert "no run" in subcommand("list")


def test_json_stays_valid_whatever_was_logged_and_lost_output_is_an_error(project):
    logs = "import math, orchestrate\nprint('said')\norchestrate.log(step=math.inf, each=[1, math.nan], loss=1)"
    project.run("-l", "--script", project.write("s.py", logs))
    (job,) = json.loads(project.run("status", "--json", "--at=last").out, parse_constant=pytest.fail)["jobs"]
    assert job["metrics"]["loss"] == 1
    assert job["steps"]["loss"] is None
    assert project.jobs()[0]["metrics"]["each"] == [1, None]
    for word in ("logs", "status"):
        full = project.spawn("sh", "-c", 'exec "$@" >/dev/full', "sh", sys.executable, ROOT / "launch.py", word)
        assert "the output is cut short" in full.ends(2).err
