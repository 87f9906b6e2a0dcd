"""A Hydra program gets in a rank what it gets under plain `python`, or under torchrun."""

import fcntl
import re
import sys
from pathlib import Path

import pytest
from harness import wait_for

CLASSES = """
    import dataclasses, enum, typing
    import hydra
    from hydra.core.config_store import ConfigStore
    from omegaconf import OmegaConf

    def choices():
        return enum.Enum("Choices", ["l1", "l2"])

    def field(default):
        return dataclasses.field(default_factory=lambda: default)

    def main():
        Loss, Twin, Hidden = choices(), choices(), choices()
        Inner = dataclasses.make_dataclass("Inner", [("mode", Hidden, Hidden.l1)])
        Outer = dataclasses.make_dataclass("Outer", [("inner", typing.Optional[Inner], None)])

        class Local(enum.Enum):
            ON = 1

        @dataclasses.dataclass
        class Config:
            loss: Loss = Loss.l1
            twin: Twin = Twin.l2
            several: typing.List[Local] = field([Local.ON])
            weights: typing.Dict[Twin, int] = field({Twin.l1: 3})
            outer: Outer = field(Outer())

        ConfigStore.instance().store(name="config", node=Config)

        @hydra.main(version_base=None, config_name="config")
        def task(cfg):
            print(cfg.loss is Loss.l2, cfg.twin is Twin.l2, cfg.several[0] is Local.ON, list(cfg.weights) == [Twin.l1])
            print(cfg.outer.inner.mode is Hidden.l2, type(OmegaConf.to_object(cfg)) is Config)
            print(hydra.compose("config").loss is Loss.l1)

        task()

    main()
"""
CALLBACK = """
from hydra.experimental.callback import Callback

class Tell(Callback):
    def on_run_start(self, config, config_name, **_):
        config.n += 10
        print("run starts")

    def on_job_start(self, **_):
        print("job starts")

    def on_run_end(self, config, job_return, **_):
        print("run ends as", job_return.status.name)
"""
TELL = "+hydra.callbacks.tell._target_=__main__.Tell"


def test_classes_that_cannot_be_imported_are_the_ranks_own(project):
    launch = [project.write("app.py", CLASSES), "loss=l2", "outer={inner:{mode:l2}}"]
    assert project.run("-l", "--app", *launch).out.replace("[rank 0]", "").split() == ["True"] * 7


@pytest.mark.parametrize("n", [0, 1])
def test_a_lone_job_fires_the_callbacks_of_a_run(project, n):
    launch = [project.app("print(cfg.n)\nassert cfg.n == 10", CALLBACK), f"+n={n}", TELL]
    plain = project.python(*launch, env={"RANK": "0"}, code=n).out
    assert project.run("-l", "--app", *launch, code=n).out.replace("[rank 0] ", "") == plain


def test_every_rank_has_what_on_run_start_changes_and_a_sweep_has_no_such_call(project):
    app = project.app("print(cfg.n)", CALLBACK)
    assert "[rank 1] 10" in project.run("-l", "-n2", "--app", app, "+n=0", TELL).out
    assert "run starts" not in project.run("-l", "--app", app, "+n=0,1", TELL).out


@pytest.mark.parametrize("mode", ["a", "w"])
def test_every_rank_reaches_the_jobs_log(project, mode):
    app = project.app("for line in range(50):\n    logging.warning('rank %d line %d', rank, line)", "import logging")
    project.run("-l", "-n3", "--app", app, f"+hydra.job_logging.handlers.file.mode={mode}")
    lines = Path(project.jobs()[0]["dir"], "app.log").read_text().splitlines()
    expected = [f"rank {rank} line {line}" for rank in range(3) for line in range(50)]
    assert sorted(line.partition(" - ")[2] for line in lines) == sorted(expected)


def test_a_job_on_several_nodes_locks_its_log_for_each_line(project):
    script = """
        import logging
        from orchestrate.job.rank import hydra_job
        logging.basicConfig(filename="job.log", format="%(message)s")
        hydra_job.lock_each_write()
        logging.warning("second")
    """
    with (project.path / "job.log").open("a") as log:
        fcntl.lockf(log, fcntl.LOCK_EX)
        rank = project.spawn(sys.executable, project.write("s.py", script))
        wait_for(lambda: re.search(rf"-> POSIX +\w+ +WRITE {rank.pid} ", Path("/proc/locks").read_text()))
        log.write("first\n")
    rank.ends()
    assert (project.path / "job.log").read_text() == "first\nsecond\n"
