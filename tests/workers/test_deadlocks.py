import pytest
from case_sweeps import marked, selected
from harness import log_of, stand_in_gpus

pytestmark = pytest.mark.slow
THE_GLOBAL_LOCK = "in take_lock: with LOCK:  # the global lock"
LINES = {
    "first_batch": THE_GLOBAL_LOCK,
    "later_batch": THE_GLOBAL_LOCK,
    "iterable": THE_GLOBAL_LOCK,
    "persistent_iterable": THE_GLOBAL_LOCK,
    "after_many_batches": THE_GLOBAL_LOCK,
    "database": THE_GLOBAL_LOCK,
    "lock_in_dataset": "in take_own_lock",
    "with_the_gil": "in take_mutex_with_the_gil",
    "openmp": "in use_openmp",
    "executor": "EXECUTOR.submit",
    "thread_pool": "dataset.pool.apply",
    "cuda": "in use_cuda",
}
REASONS = {
    "open_file": "shares its position in",
    "global_file": "shares its position in",
    "pipe": "holds a pipe or a socket",
    "unseeded": "gave other batches than its predecessor",
    "no_exact_copy": "20 new workers have done the same",
    "hashes": "20 new workers have done the same",
}
# Variants of the other cases. A rescue costs a new interpreter, and CI has two.
LONG = {"later_batch", "iterable", "after_many_batches", "database", "with_the_gil", "thread_pool", "cuda"}
LONG |= {"global_file", "hashes"}


@pytest.fixture(scope="module")
def jobs(shared_project, request):
    cases = f"+case={','.join([*selected(request, [*REASONS, *LINES]), 'slow', 'unpicklable'])}"
    app = shared_project.copy("deadlocks.py")
    shared_project.run("-l", "--app", app, cases, "hydra.launcher.stall_kill_s=30", env=stand_in_gpus(7), code=None)
    return shared_project.cases()


@pytest.mark.parametrize("case", marked(LINES, LONG))
def test_a_stuck_worker_is_replaced_with_no_batch_changed_and_one_warning(jobs, case):
    assert jobs[case]["failure"] is None
    troubled, untroubled = jobs[case]["result"]
    assert troubled == untroubled
    assert len(troubled[0]) >= 6
    assert log_of(jobs[case], "rank0.err").count(LINES[case]) == 1
    assert ("new interpreters" in str(jobs[case]["warnings"])) == (case in ("with_the_gil", "openmp", "cuda"))


@pytest.mark.parametrize("case", marked(REASONS, LONG))
def test_a_worker_that_cannot_be_replaced_exactly_fails_the_job_with_the_line_and_the_reason(jobs, case):
    assert "deadlocked at deadlocks.py" in jobs[case]["failure"]["message"]
    assert REASONS[case] in log_of(jobs[case], "rank0.traceback")


def test_the_server_starts_only_for_a_rescue_and_is_no_child_of_the_rank(project):
    script = """
        import os, psutil, torch, orchestrate
        class Squares(torch.utils.data.Dataset):
            def __getitem__(self, index):
                if index == 3 and os.getppid() == RANK:
                    raise RuntimeError("Cannot re-initialize CUDA in forked subprocess")
                assert orchestrate.__file__  # A warm rank and a new interpreter have our package from two places.
                return index**POWER
        POWER, RANK = 2, os.getpid()
        for count in (3, 4):
            batches = list(torch.utils.data.DataLoader(Squares(), sampler=range(count), num_workers=1, collate_fn=sum))
            print(batches, any("-wor" in each.name() for each in psutil.Process().parent().children()))
        try:
            os.wait()
        except ChildProcessError:
            print("alone")
    """
    said = project.run("-l", "--script", project.write("train.py", script), "hydra.launcher.snapshot=true").out
    assert said.replace("[rank 0] ", "").splitlines() == ["[0, 1, 4] False", "[0, 1, 4, 9] True", "alone"]


def test_a_slow_worker_is_left_alone(jobs):
    troubled, untroubled = jobs["slow"]["result"]
    assert troubled == untroubled
    assert "warning: loader" not in log_of(jobs["slow"], "rank0.err")


def test_a_batch_that_cannot_be_pickled_fails_the_job_instead_of_hanging_it(jobs):
    said = log_of(jobs["unpicklable"], "rank0.err") + jobs["unpicklable"]["failure"]["message"]
    assert "pickle" in said
    assert "DataLoader worker" in said
