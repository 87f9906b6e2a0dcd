"""Runs CPython's own tests under plain Python and as a rank, and lists those that pass only under plain Python.

python tests/cpython.py [MODULE ...]

On Debian, they are in the package libpython3.11-testsuite.
"""

import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).resolve().parent.parent
MODULES = [
    *("test_atexit", "test_finalization", "test_gc", "test_sys", "test_runpy", "test_import", "test_importlib"),
    *("test_threading", "test_thread", "test_threading_local", "test_signal", "test_faulthandler", "test_logging"),
    *("test_fork1", "test_wait3", "test_wait4", "test_subprocess", "test_multiprocessing_main_handling"),
    *("test_multiprocessing_fork", "test_multiprocessing_forkserver", "test_multiprocessing_spawn"),
]


def passed(command, module):
    """Return the names of the module's tests that have passed."""
    with tempfile.TemporaryDirectory() as folder:
        report = Path(folder, "report.xml")
        arguments = ["--junit-xml", str(report), module]
        subprocess.run([*command, *arguments], cwd=folder, stdin=subprocess.DEVNULL, capture_output=True)
        cases = ElementTree.parse(report).iter("testcase") if report.exists() else []
        return {case.get("name") for case in cases if not {"failure", "error", "skipped"} & {part.tag for part in case}}


def main():
    total = 0
    differences = []
    for module in sys.argv[1:] or MODULES:
        plain = passed([sys.executable, "-m", "test"], module)
        assert plain, f"no test of {module} passes under plain Python. Is CPython's test suite installed?"
        rank = passed([sys.executable, str(ROOT / "launch.py"), "-l", "--module", "test", "--"], module)
        print(f"{module}: {len(plain & rank)} of {len(plain)}", *sorted(plain - rank), sep="\n  ", flush=True)
        total = total + len(plain)
        differences = [*differences, *(plain - rank)]
    print(f"{total - len(differences)} of {total} tests pass as a rank too")
    sys.exit(bool(differences))


if __name__ == "__main__":
    main()
