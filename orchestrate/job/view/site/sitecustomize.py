"""A job's PYTHONPATH leads each Python that it starts here. This sets up the view, and leaves no trace on the path."""

import os
import sys


def _start_view() -> None:
    """Import the view by its folder. This Python may lack Orchestrate, or have another version of it."""
    package = type(sys)("_orchestrate_view")
    package.__path__ = [os.path.dirname(os.path.dirname(__file__))]
    sys.modules[package.__name__] = package
    __import__("_orchestrate_view.starting").starting.in_child()


def _import_the_one_that_we_hide() -> None:
    """Where there is none, `site` gets the ImportError that it expects."""
    del sys.modules["sitecustomize"]
    __import__("sitecustomize")


sys.path[:] = [entry for entry in sys.path if not entry.endswith("/orchestrate/job/view/site")]
if sys.version_info >= (3, 8) and "_orchestrate_view" not in sys.modules:
    _start_view()
_import_the_one_that_we_hide()
