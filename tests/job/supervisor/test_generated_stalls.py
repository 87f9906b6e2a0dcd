"""Seeded hangs name the right rank and line, and slow but healthy jobs are never ended."""

import http.server
import re
import threading

import pytest
from harness import log_of, stand_in_gpus, wait_for
from programs import generated_stalls

pytestmark = pytest.mark.slow
# On a busy machine an earlier report may be about the start-up, and names no one.
BLAME = r"job (\d+) has made no progress.*\n  rank \d \("
IMPATIENT = ["hydra.launcher.stall_report_s=3", "hydra.launcher.stall_kill_s=4"]
HANGS_THAT_WAIT = [35, 36, 38, 40]  # Both kinds that must be ended, a poll, and a wait at the store.
ONE_OF_EACH_THAT_WAITS = [35, 36, 37, 38, 40]  # test_hangs.py has the healthy job that computes.


def launch(project, seeds, hangs, **env):
    app = project.copy("generated_stalls.py")
    keys = [f"+seed={','.join(map(str, seeds))}", f"+hangs={hangs}"]
    return project.start("-l", "-n4", "--app", app, *keys, *IMPATIENT, env=stand_in_gpus(4 * 7) | env)


BATCHES = [pytest.param(range(first, first + 7), marks=pytest.mark.long) for first in range(0, 105, 7)]


@pytest.mark.parametrize("seeds", [HANGS_THAT_WAIT, *BATCHES], ids=str)
@pytest.mark.timeout(900)
def test_each_hang_is_reported_with_its_rank_and_line(project, seeds):
    running = launch(project, seeds, True)
    wait_for(lambda: len(set(re.findall(BLAME, running.err))) == len(seeds), timeout=150)
    plans = [generated_stalls.plan(seed, generated_stalls.HANGS) for seed in seeds]
    idle = (generated_stalls.waits, generated_stalls.loses_its_pool)
    hopeless = [n for n, (*_, trouble, background) in enumerate(plans) if trouble in idle and background is None]
    wait_for(lambda: all(project.jobs()[n]["state"] == "failed" for n in hopeless), "the hopeless jobs to be ended")
    project.run("cancel")
    running.ends(1)
    jobs = project.jobs()
    for seed, job in zip(seeds, jobs, strict=True):
        rank, _, call, trouble, _ = generated_stalls.plan(seed, generated_stalls.HANGS)
        _, culprit, line, *_ = (notes := log_of(job, "notes.txt"))[re.search(BLAME, notes).start() :].splitlines()
        assert culprit.startswith(f"  rank {rank} ("), (seed, call)
        assert f"in {trouble.__name__}:" in line, (seed, call)
        assert (job["state"], (job["failure"] or {}).get("rank")) in [("failed", rank), ("cancelled", None)]
        assert not (job["failure"] and trouble is generated_stalls.spins), "a rank that computes must never be ended"


@pytest.mark.parametrize("seeds", [ONE_OF_EACH_THAT_WAITS, *BATCHES], ids=str)
@pytest.mark.timeout(900)
@pytest.mark.long
def test_no_healthy_job_is_ended(project, seeds):
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), generated_stalls.SlowServer) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        launch(project, seeds, False, SLOW_SERVER=f"http://127.0.0.1:{server.server_port}/", no_proxy="*").ends()
        server.shutdown()


@pytest.mark.parametrize(("body", "is_reported"), [("threading.Event().wait()", True), ("chatter(20)", False)])
def test_only_the_main_threads_output_is_progress(project, body, is_reported):
    top = """
        import threading
        def chatter(count):
            any(print("alive") or time.sleep(0.2) for _ in [None] * count)
    """
    app = project.app(f"threading.Thread(target=chatter, args=[10**6], daemon=True).start()\n{body}", top)
    running = project.start("-l", "--app", app, "hydra.launcher.stall_report_s=2")
    if is_reported:
        running.shows("Event().wait()")
        project.run("cancel")
    assert ("no progress" in running.ends(None).err) == is_reported
