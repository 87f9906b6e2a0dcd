"""A worker has the settings that the task has made in a package, or the job does not go on as though it had."""

import pytest
from harness import log_of, stand_in_gpus

pytestmark = pytest.mark.slow
PACKAGE = """
    import threading
    _options, _local = {"display": {"digits": 6, "format": print}}, threading.local()
    def set_option(value): _options["display"]["digits"] = value
    def set_local(value): _local.mode = value
    def read(): return [_options["display"]["digits"], getattr(_local, "mode", None)]
"""
TASK = """
    import os, threading, torch, installed
    LOCK = threading.Lock()

    def read(_):
        with LOCK:
            if os.environ.get("RANK_PID") == str(os.getppid()):
                raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
            return [*installed.read(), torch.hub.get_dir() == "/own", torch.get_float32_matmul_precision()]

    def main(cfg):
        setters = {
            "option": lambda: installed.set_option(2),
            "local": lambda: installed.set_local("on"),
            "hub": lambda: torch.hub.set_dir("/own"),
            "matmul": lambda: torch.set_float32_matmul_precision("high"),
        }
        for name in setters.keys() & {cfg.case} or setters:
            setters[name]()
        expected = read(None)
        if cfg.case == "deadlock":
            LOCK.acquire()
        if cfg.case == "cuda":
            os.environ["RANK_PID"] = str(os.getpid())
        assert list(torch.utils.data.DataLoader([0], num_workers=1, collate_fn=read)) == [expected]
"""


def launch(project, *keys):
    project.write("site-packages/installed.py", PACKAGE)
    project.write("mine.py", TASK)
    env = stand_in_gpus(4) | {"PYTHONPATH": str(project.path / "site-packages")}
    project.run("-l", "-n1", "task._target_=mine.main", *keys, env=env, code=None)
    return project.cases()


@pytest.mark.long
def test_by_default_a_worker_has_every_setting_also_after_a_deadlock(project):
    jobs = launch(project, "+case=all,deadlock")
    assert [job["failure"] for job in jobs.values()] == [None, None]
    assert "warning" not in log_of(jobs["all"], "rank0.err")


@pytest.mark.long
def test_the_server_starts_no_worker_that_lacks_one(project):
    jobs = launch(project, "+case=option,local,hub,matmul", "hydra.launcher.start_method=forkserver")
    assert [job["failure"] for job in jobs.values()] == [None] * 4
    assert "re-initialize CUDA" in log_of(launch(project, "+case=cuda")["cuda"], "rank0.traceback")
