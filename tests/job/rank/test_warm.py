"""A rank starts warm only where a new interpreter would import the same files under the same variables."""

import statistics
import sys
import threading
import types

import pytest

from orchestrate.job.rank import warm
from orchestrate.runs.records import Program


@pytest.fixture
def starts_warm(tmp_path, monkeypatch):
    """Return a function that takes this process for the queue, and says whether a program may start in it."""
    monkeypatch.setattr(warm, "_preload", None)
    monkeypatch.setattr(threading, "active_count", lambda: 1)
    monkeypatch.delitem(sys.modules, "sitecustomize", raising=False)
    (tmp_path / "main.py").write_text("import torch")
    program = Program("file", str(tmp_path / "main.py"), [], str(tmp_path), [str(tmp_path)])

    def ask(**variables):
        warm.note_preload({}, set())
        return warm.is_exact(program, "", variables)

    return ask


def test_only_a_variable_that_is_read_at_import_matters(starts_warm):
    assert starts_warm(EDITOR="vi")
    assert not starts_warm(OMP_NUM_THREADS="3")


def test_a_file_that_shadows_a_loaded_module_needs_a_cold_start(starts_warm, tmp_path):
    (tmp_path / f"{statistics.__name__}.py").touch()
    assert not starts_warm()


def test_a_sitecustomize_of_the_users_needs_a_cold_start(starts_warm, tmp_path, monkeypatch):
    module = types.ModuleType("sitecustomize")
    module.__file__ = str(tmp_path / "lib/sitecustomize.py")
    monkeypatch.setitem(sys.modules, "sitecustomize", module)
    assert not starts_warm()
