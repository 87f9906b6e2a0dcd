"""`make test-gpu`: runs the tests that need a GPU, and ends with a short report to send to the maintainers.

The report has versions and results, and no name of a host or a user. Arguments go to pytest.
"""

import platform
import shutil
import subprocess
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest

TESTS = Path(__file__).parent
OTHERS = "other checks"


class Results:
    """It is a plugin of pytest's."""

    def __init__(self):
        self.problems = {}
        self.outcomes = {}

    def pytest_collection_finish(self, session):
        for item in session.items:
            mark = item.get_closest_marker("problem")
            self.problems[item.nodeid] = mark.args[0] if mark else OTHERS

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.outcomes[report.nodeid] = report.outcome

    def lines(self):
        counts = defaultdict(Counter)
        for test, problem in sorted(self.problems.items(), key=lambda each: each[1] == OTHERS):
            counts[problem][self.outcomes.get(test, "skipped")] += 1
        for problem, count in counts.items():
            word = "FAILED" if count["failed"] else "ok" if count["passed"] else "not run"
            yield f"{word:8}{problem}: {', '.join(f'{n} {outcome}' for outcome, n in sorted(count.items()))}"
        yield from (f"failed: {test.partition('::')[2]}" for test, how in self.outcomes.items() if how == "failed")


def output_of(*command):
    if not shutil.which(command[0]):
        return ""
    return subprocess.run(command, capture_output=True, text=True, cwd=TESTS).stdout.strip()


def machine():
    import torch

    yield f"commit {output_of('git', 'describe', '--always', '--dirty') or 'unknown'}, {platform.platform()}"
    nccl = ".".join(map(str, torch.cuda.nccl.version())) if torch.distributed.is_nccl_available() else "none"
    yield f"Python {platform.python_version()}, torch {torch.__version__}, CUDA {torch.version.cuda}, NCCL {nccl}"
    fields = "--query-gpu=name,driver_version,compute_mode,persistence_mode"
    for card, count in Counter(output_of("nvidia-smi", fields, "--format=csv,noheader").splitlines()).items():
        yield f"{count} x {card} (driver, compute mode, persistence)"
    yield f"torch sees {torch.cuda.device_count()} GPU(s). With fewer than 2, some tests are skipped"


def main():
    results = Results()
    code = pytest.main(["-q", "-m", "gpu", str(TESTS / "test_gpu.py"), *sys.argv[1:]], plugins=[results])
    print("\n--- Please send us this report ---", *machine(), *results.lines(), sep="\n")
    return int(code) or int("passed" not in results.outcomes.values())


if __name__ == "__main__":
    sys.exit(main())
