"""A program without torch for tests of stages, and the checks that both backends must pass."""

import contextlib
import os
import re
import signal
import sys
from pathlib import Path

import psutil
from harness import ROOT, wait_for

import orchestrate

CONFIG = """
    lr: 1
    seed: 0
    start: null
    bonus: %d
    base: 0
    gate: null
    fails: false
    out: ${hydra:runtime.output_dir}/weights
"""
PROGRAM = """
    import os, time
    from pathlib import Path
    import hydra, orchestrate
    from lib import VERSION

    @hydra.main("conf", "config", version_base=None)
    def main(cfg):
        print("up", flush=True)
        while cfg.gate and cfg.gate not in os.listdir():
            time.sleep(0.05)
        assert not (cfg.fails and cfg.lr == 3) or "mended" in os.listdir()
        score = (float(Path(cfg.start).read_text()) if cfg.start else cfg.lr) + cfg.seed / 10 + cfg.bonus
        Path(cfg.out).write_text(str(score))
        orchestrate.log(step=1, score=score)
        return [VERSION, cfg.base]

    if __name__ == "__main__":
        main()
"""


def start_the_manuals_study(project, flag):
    code = re.search(r"(?s)```sh\n(.*?)```", (ROOT / "docs/concepts/stages.md").read_text())[1]
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    return project.spawn("bash", "-ec", code.replace("orchestrate -l ", f"orchestrate {flag} "), env=path)


def check_the_manuals_study(project):
    """Return its table."""
    pre, tuned, evaluated = (project.jobs(run) for run in ("pre", "tune", "eval"))
    best = sorted(pre, key=lambda job: job["result"])[1:]
    assert sorted(job["parent"] for job in tuned) == sorted(job["dir"] for job in best * 3)
    assert [job["parent"] for job in evaluated] == [job["dir"] for job in tuned]
    peaks = [job["metrics"]["val_accuracy"] for job in project.jobs("tune", "--at=max")]
    assert [job["result"] for job in evaluated] == peaks
    assert min(peaks) > min(job["result"] for job in best)
    table = (project.path / "table.tex").read_text()
    assert table.count(" & 3 & ") == table.count(r"\textbf") == 2
    assert "parent.parent.optimizer.lr" in table
    assert (project.path / "figure.png").stat().st_size > 10_000
    return table


def write_version(project, version):
    project.write("lib.py", f"VERSION = {version}")
    project.write("conf/config.yaml", CONFIG % (100 * (version - 1)))
    return project.write("train.py", PROGRAM)


def states(project, run):
    return [job["state"] for job in project.jobs(run)]


def note(project, run):
    return (project.status(run)["stage"] or {"note": ""})["note"]


def drivers(project, folder=None):
    """The drivers, or those of that run. Other processes may end while we look."""
    found = []
    for process in project.processes():
        with contextlib.suppress(psutil.NoSuchProcess):
            words = process.cmdline()
            if words[3:4] == ["driver"] and (folder is None or folder in words):
                found.append(process)
    return found


def waiter(project, run):
    (found,) = drivers(project, project.status(run)["dir"])
    return found


def study_with_a_failed_first_stage(project, flag, meanwhile=lambda: None):
    """Type three stages at once, spoil the code, and have the first stage fail and the second's waiter killed."""
    launch = [flag, "--app", write_version(project, 1), "--detach"]
    project.run(*launch, "--name=pre", "lr=1,2,3", "fails=true", "gate=go")
    tuning = ["--each=pre", "--top=2", "--by=score", "seed=0,1", "start=${parent:out}", "base=${parent:lr}"]
    project.run(*launch, "--name=ft", *tuning, "gate=go-on")
    project.run(*launch, "--name=eval", "--each=ft", "start=${parent_dir}/weights", "base=${parent:base}")
    write_version(project, 2)
    project.write("train.py", "raise SystemExit('this is a later edit')")
    assert "still running" in note(project, "eval")

    project.write("go", "")
    wait_for(lambda: states(project, "pre") == ["completed", "completed", "failed"])
    assert "job 2 failed" in note(project, "ft")
    assert "job 2 failed" in note(project, "eval")
    killed = waiter(project, "ft")
    killed.send_signal(signal.SIGKILL)
    wait_for(lambda: "`resume` starts another" in note(project, "ft"))
    project.run("resume", "ft", "--detach")
    assert "will start by itself" in project.refused("resume", "ft", "--detach")

    project.write("mended", "")
    project.run("resume", "pre", "--detach")
    meanwhile()
    project.write("go-on", "")
    project.start("wait", "eval").ends(timeout=120)

    pre, tuned, evaluated = (project.jobs(run) for run in ("pre", "ft", "eval"))
    assert [job["parent"] for job in tuned] == [pre[1]["dir"]] * 2 + [pre[2]["dir"]] * 2
    assert [job["result"] for job in evaluated] == [[1, 2], [1, 2], [1, 3], [1, 3]]
    table = orchestrate.Run(project.status("eval")["dir"]).table(group="seed")
    assert [(row["parent.parent.lr"], row["completed"], round(row["score"], 2)) for row in table] == [
        (2, 2, 2.05),
        (3, 2, 3.05),
    ]
    assert [job["attempts"] for job in evaluated] == [1] * 4
    return tuned
