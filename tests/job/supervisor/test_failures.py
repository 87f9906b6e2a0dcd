import os
import re

import pytest
from harness import COLD, log_of, stand_in_gpus, verdict_of

EXPECTED = {  # kind, words of the message, words of the detail
    "raise": ("exception", "raised ValueError: bad batch", 'raise ValueError("bad batch")'),
    "peers_sleep": ("exception", "raised ValueError", "in fail"),
    "rank0_returned": ("exception", "raised ValueError", "in fail"),
    "thread": ("exception", "raised ValueError", "in fail"),
    "unpicklable": ("exception", "TwoArguments: no pickle", "raise TwoArguments("),
    "segfault": ("signal", "killed by SIGSEGV", "ctypes.string_at(0)"),
    "kill": ("signal", "killed by SIGKILL", "memory ran out"),
    "exit3": ("exit", "exited with status 3", "sys.exit(3)"),
    "exit0": ("exit", "exited with status 0 while others still needed it", "sys.exit(0)"),
    "hard_exit": ("exit", "exited with status 4", ""),
    "never_joins": ("exit", "returned while others waited for it in init_process_group", ""),
    "files": ("exception", "Too many open files", "ulimit -n"),
    "disk": ("exception", "No space left", "The disk is full"),
    "worker": ("exception", "DataLoader worker", "memory ran out"),
}


@pytest.fixture(scope="module")
def sweep(shared_project):
    cases = ",".join([*EXPECTED, "first_done"])
    app = shared_project.copy("failures.py")
    done = shared_project.run("-l", "-n3", "--app", app, f"+case={cases}", env=stand_in_gpus(12), code=1)
    return done, shared_project.cases()


@pytest.mark.slow
@pytest.mark.parametrize("case", EXPECTED)
def test_the_rank_that_failed_first_is_blamed(sweep, case):
    kind, message, detail = EXPECTED[case]
    job = sweep[1][case]
    assert (job["state"], job["failure"]["rank"], job["failure"]["kind"]) == ("failed", 1, kind)
    assert message in job["failure"]["message"]
    assert detail in verdict_of(job)["detail"]


@pytest.mark.slow
def test_a_rank_that_merely_finishes_first_is_no_failure(sweep):
    assert (sweep[1]["first_done"]["state"], sweep[1]["first_done"]["result"]) == ("completed", "early")


@pytest.mark.slow
def test_the_console_has_each_distinct_failure_once_and_no_frames_of_ours(sweep):
    said = sweep[0].err
    assert said.count('raise ValueError("bad batch")') == 1
    assert "jobs 1-3 failed in the same way" in said
    assert "ranks 0, 2 were stopped because of it" in said
    assert "orchestrate/job/rank/hydra_job.py" not in said
    assert "site-packages/hydra" not in said


@pytest.mark.slow
def test_the_traceback_lies_beside_the_logs(sweep):
    assert "ValueError: bad batch" in log_of(sweep[1]["raise"], "rank1.traceback")


def test_a_plain_hydra_program_exits_1_with_the_verdict_last(project):
    app = project.app("assert rank == 0, 'only rank 1 fails'")
    launcher = ["hydra/launcher=orchestrate_local", "hydra.launcher.tasks_per_node=2"]
    said = project.python(app, "-m", *launcher, code=1).err
    assert "job 0 failed: rank 1 (" in said
    assert said.count("Traceback") == 1
    assert "Logs: multirun/" in said.splitlines()[-1]


def test_an_error_at_import_in_the_rank_is_the_ranks_failure(project):
    app = project.app("pass", top="assert 'RANK' not in os.environ, 'at import'")
    assert "raised AssertionError: at import" in project.run("-l", "--app", app, COLD, code=1).err


@pytest.mark.parametrize(("restarts", "state"), [(1, "failed"), (2, "completed")])
def test_a_crash_restarts_all_ranks_up_to_max_restarts(project, restarts, state):
    app = project.app("assert rank == 0 or os.environ['TORCHELASTIC_RESTART_COUNT'] == '2'")
    done = project.run("-l", "-n2", "--app", app, f"hydra.launcher.max_restarts={restarts}", code=None)
    (job,) = project.jobs()
    assert (job["state"], job["attempts"]) == (state, restarts + 1)
    assert done.err.count("job 0 restarts") == restarts


@pytest.mark.slow
def test_a_killed_worker_leaves_no_shared_memory(sweep):
    (segment,) = re.findall(r"segment (\S+)", sweep[0].out)
    assert not os.path.exists(segment)
