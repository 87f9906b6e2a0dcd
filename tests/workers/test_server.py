import pytest
from harness import COLD, log_of, stand_in_gpus

pytestmark = pytest.mark.slow
SERVER = "hydra.launcher.start_method=forkserver"
EXPECTED = {
    "lambdas": [[10, "0"], [11, "1"]],
    "local_class": [0, 2],
    "persistent": True,
    "iterable": [[True, 0, 1]],
    "process_state": ["set", "/usr", "torch.float64"],
    "changed_globals": [2110, 2111, 2120, 2121],
    "late_module": [7, 8],
    "closure_state": [5, 5],
    "sentinel": [True, True],
    "unnamed_global": [3, 3, 1, 1],
    "holds_lock": [0, 1, 0, 1],
    "global_database": [6, 6],
    "arrays": [[6, 2, 2, "memmap"], [10, 4, 3, "memmap"], [0, 1, 2, 3, 4, 5], [9, 9], 0, False],
    "shared_array": [4, 4],
    "random_streams": 6,
    "logs": [True, True],
    "explicit_context": True,
    "own_start_method": True,
    "own_pool": True,
    "held_lock": [0, 1],
    "openmp": [1 << 22] * 2,
}
FALL_BACK = {"holds_lock": "Calls.parts['db']", "global_database": "__main__.DATABASE", "shared_array": "cache"}


def launch(project, cases, *more, code=0):
    long = project.path / ("t" * 150)
    long.mkdir()
    app = project.copy("workers.py", "helper.py", "late.py")
    project.run(
        "-l", "--app", app, f"+case={','.join(cases)}", *more, code=code, env=stand_in_gpus(4) | {"TMPDIR": str(long)}
    )
    assert not [path for path in long.iterdir() if path.name.startswith(("orchestrate", "pymp"))]
    return project.cases()


@pytest.fixture(scope="module")
def jobs(shared_project):
    return launch(shared_project, EXPECTED, SERVER, "+hurries=true", "hydra.launcher.stall_kill_s=20", code=None)


@pytest.mark.parametrize("case", EXPECTED)
def test_workers_see_what_forked_ones_would(jobs, case):
    assert (jobs[case]["failure"], jobs[case]["result"]) == (None, EXPECTED[case])
    warnings = [line for line in log_of(jobs[case], "rank0.err").splitlines() if "start by fork" in line]
    assert len(warnings) == (case in FALL_BACK)
    assert all(FALL_BACK[case] in warning and "deadlock" in warning for warning in warnings)


@pytest.mark.long
def test_a_rank_that_starts_cold_has_such_workers_too(project):
    found = launch(project, EXPECTED, SERVER, COLD)
    assert {case: job["result"] for case, job in found.items()} == EXPECTED


def test_a_workers_log_records_are_kept(jobs):
    assert log_of(jobs["logs"], "rank0.out").count("[data][INFO] - from a worker") == 2


@pytest.mark.long
def test_the_deadlocks_are_real_under_fork(project):
    fork = ["hydra.launcher.start_method=fork", "hydra.launcher.stall_kill_s=2", "hydra.launcher.timeout_min=0.25"]
    jobs = launch(project, ["held_lock", "openmp"], *fork, code=1)
    assert jobs["held_lock"]["failure"]["kind"] == "hang"
    assert "in locked: with LOCK:" in jobs["held_lock"]["failure"]["message"]
    assert jobs["openmp"]["failure"]["kind"] == "hang"


@pytest.mark.parametrize(("way", "method"), [("--script", "auto"), ("--app", "forkserver")])
@pytest.mark.long
def test_a_program_whose_import_starts_a_thread_still_gets_safe_workers(project, way, method):
    program = """
        import threading, hydra, torch
        LOCK = threading.Lock()
        OFFSET = {"by": 5}
        threading.Thread(target=lambda: (LOCK.acquire(), threading.Event().wait()), daemon=True).start()

        class Items(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                with LOCK:
                    return torch.tensor(shifted(index))

        def shifted(index):
            return index + OFFSET["by"]

        def main(cfg=None):
            print([int(item) for item in torch.utils.data.DataLoader(Items(), num_workers=2)])
    """
    last = "main()" if way == "--script" else "hydra.main(version_base=None)(main)()"
    done = project.run(
        "-l",
        way,
        project.write("unguarded.py", f"{program}\n        {last}\n"),
        f"hydra.launcher.start_method={method}",
    )
    assert "[rank 0] [5, 6]" in done.out
    assert ("deadlocked" in done.err) == ("fork" in done.err) == (method == "auto")


@pytest.mark.long
def test_spawn_can_be_chosen(project):
    top = "import torch\ndef stamp(_):\n    return __name__"
    app = project.app("print(*torch.utils.data.DataLoader([0], num_workers=1, collate_fn=stamp))", top=top)
    assert "__mp_main__" in project.run("-l", "--app", app, "hydra.launcher.start_method=spawn").out
