"""The axes, panels and legends of `plot`."""

import json

import numpy as np
import pretend
import pytest
from made_runs import add_job, make_run, subcommand
from matplotlib.figure import Figure

from orchestrate.runs import files
from orchestrate.runs.records import Attempt, State
from orchestrate.util.errors import Refused


@pytest.fixture
def plot(tmp_path, monkeypatch):
    """Run `plot` with some words, and return its figure."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    return lambda *words: (subcommand("plot", *words), figures[-1])[1]


def sweep():
    run = make_run("sweep")
    for decay in (0, 0.1):
        for net in ("a", "b"):
            for seed in range(3):
                best = 10 * decay + (net == "b") + seed
                history = [(step, {"acc": best - abs(step - 2), "loss": step, "epoch": step // 2}) for step in range(4)]
                add_job(run, ["+size=8", f"+decay={decay}", f"+net={net}", f"+seed={seed}"], history)
    return run


def legend(figure):
    return [text.get_text() for text in figure.legends[0].get_texts()]


def marked(axes):
    return [line.get_xydata().tolist() for line in axes.lines if line.get_marker() == "o"]


def test_over_a_swept_key_each_point_is_a_mean_with_its_deviation(plot, capsys):
    add_job(sweep(), ["+size=8", "+decay=0", "+net=a", "+seed=3"], [(0, {"acc": 99})], "failed")
    figure = plot("--x", "decay", "-m", "acc:max", "--at", "max", "--log-x")
    (axes,) = figure.axes
    assert marked(axes) == [[[0, 1], [0.1, 2]], [[0, 2], [0.1, 3]]]
    assert axes.collections[0].get_segments()[0].tolist() == [[0, 0], [0, 2]]
    assert (axes.get_xscale(), axes.get_ylabel(), legend(figure)) == ("symlog", "acc (max) ↑", ["net=a", "net=b"])
    assert "leaves out 1 failed job" in capsys.readouterr().err

    (axes,) = plot("--x", "net", "--group", "seed,decay", "-m", "acc").axes
    assert marked(axes) == [[[0, 0.5], [1, 1.5]]]
    assert [label.get_text() for label in axes.get_xticklabels()] == ["a", "b"]


def test_several_metrics_of_some_jobs_over_the_epochs(plot):
    sweep()
    figure = plot("--metrics", "loss,acc", "--x", "epoch", "--job", "0,3")
    assert [axes.get_ylabel() for axes in figure.axes] == ["loss", "acc"]
    assert figure.axes[0].lines[0].get_xydata().tolist() == [[0, 0.5], [1, 2.5]]
    assert legend(figure) == ["net=a", "net=b"]
    assert plot("--job", "0").legends == []


def test_the_time_leaves_out_the_wait_between_two_attempts(plot, tmp_path):
    run = pretend.new_run(tmp_path / "run")
    (job,) = pretend.submit(run, pretend.job(0))
    rows = []
    for attempt, (started, steps) in enumerate([(1000, (1, 2, 3)), (9000, (3, 4))]):
        folder = pretend.begin(run, job)
        files.write(folder.record, vars(files.read(Attempt, folder.record)) | {"started": started})
        pretend.end(folder, State.COMPLETED if attempt else State.STOPPED, again=not attempt)
        for index, step in enumerate(steps, 1):
            rows.append({"step": step, "metrics": {"loss": step}, "time": started + 60 * index, "attempt": attempt})
    (run.metrics(0) / "0.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (axes,) = plot("run", "--x", "time").axes
    assert axes.get_xlabel() == "time (min)"
    np.testing.assert_allclose(axes.lines[0].get_xdata(), [1, 2, 3, 4])


def test_a_log_axis_says_what_it_leaves_out(plot, capsys):
    sweep()
    assert plot("-m", "loss", "--log-y", "--job", "0").axes[0].get_yscale() == "log"
    assert "leaves out 1 value(s) of loss" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "fix"),
    [
        (["--x", "decai"], "Did you mean 'decay'"),
        (["--x", "net", "--log-x"], "not all numbers"),
        (["--x", "seed", "--group"], "cannot be averaged over"),
        (["--at", "max"], "goes with --x"),
        (["--x", "time"], "no job has its time on record"),
        (["-m", "acc,los"], "Did you mean 'loss'"),
        (["--state", "failed"], "12 completed"),
    ],
)
def test_what_cannot_be_drawn_is_refused(plot, words, fix):
    sweep()
    with pytest.raises(Refused, match=fix):
        plot(*words)
