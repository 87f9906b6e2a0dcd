"""Two stalls whose report has their cause."""

import signal

import pytest

from orchestrate.job.messages import Sample
from orchestrate.job.supervisor import stall_report

SOON = "hydra.launcher.stall_report_s=1"


def report_of(launch, words):
    launch.shows(words)
    launch.send_signal(signal.SIGTERM)
    return launch.ends(None).err


@pytest.mark.parametrize("pool", ["multiprocessing.Pool(1)", "concurrent.futures.ProcessPoolExecutor(1)"])
def test_a_pool_that_is_started_during_an_import(project, pool):
    module = f"""
        import concurrent.futures, multiprocessing

        def double(number):
            return 2 * number

        doubled = list({pool}.map(double, [1, 2]))
    """
    project.write("prepared.py", module)
    launch = project.start("-l", "--script", project.write("train.py", "import prepared"), SOON)
    assert "prepared.py:6" in report_of(launch, "was started while prepared.py is being imported")


@pytest.mark.slow
def test_the_lock_file_of_a_killed_build(project):
    program = """
        import torch.utils.cpp_extension

        torch.utils.cpp_extension.load("tiny", ["tiny.cpp"], build_directory="built")
    """
    project.write("tiny.cpp", "")
    project.write("built/lock", "")
    launch = project.start("-l", "--script", project.write("train.py", program), SOON)
    assert f"waits for the lock file {project.path}/built/lock" in report_of(launch, "delete the file")


def test_a_lock_file_is_not_blamed_while_another_rank_builds():
    waits = Sample(where="train.py:3", lock_file="/built/lock")
    builds = Sample(where="train.py:3", builds_extension=True)
    assert "/built/lock" in stall_report.diagnose({0: waits, 1: waits}, {}).lines[-1]
    assert "/built/lock" not in "".join(stall_report.diagnose({0: builds, 1: waits}, {}).lines)
