"""The kind of loop in which a thread keeps waking tells whether it is getting anywhere."""

import subprocess

import pytest

from orchestrate.job.guard.loops import Loop, innermost
from orchestrate.util.stacks import Frame


@pytest.mark.parametrize(
    ("source", "kind"),
    [
        ("for name in names:\n    HERE", Loop.COUNTS),
        ("done = [\n    HERE for name in names\n]", Loop.COUNTS),
        ("while step < 9:\n    step += 1\n    HERE", Loop.COUNTS),
        ("while line := read():\n    HERE", Loop.STORES),
        ("for epoch in epochs:\n    while not ready():\n        HERE", Loop.POLLS),
        ("for epoch in epochs:\n    def wait():\n        HERE", Loop.POLLS),
        ("for epoch in epochs:\n    pass\nHERE", Loop.POLLS),
    ],
)
def test_the_innermost_loop_decides(tmp_path, source, kind):
    (tmp_path / "train.py").write_text(source)
    assert innermost([Frame(str(tmp_path / "train.py"), source.partition("HERE")[0].count("\n") + 1, "f")]) is kind


@pytest.mark.parametrize(("call", "kind"), [("time.sleep(delay)", Loop.POLLS), ("self._try_wait(0)", Loop.COUNTS)])
def test_a_librarys_loop_counts_only_if_it_sleeps(tmp_path, call, kind):
    (tmp_path / "train.py").write_text("for name in names:\n    run(name)")
    with open(subprocess.__file__) as library:
        line = next(number for number, text in enumerate(library, 1) if call in text)
    assert innermost([Frame(str(tmp_path / "train.py"), 2, "f"), Frame(subprocess.__file__, line, "_wait")]) is kind
