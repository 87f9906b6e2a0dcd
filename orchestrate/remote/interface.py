"""All that the core calls of `--on`. Every subcommand imports this, so most of it loads only at its first use."""

import importlib
from typing import TYPE_CHECKING, Any

from orchestrate.remote.copy_state import host_of, live_hosts, stage_state, statuses
from orchestrate.remote.run_names import is_local

if TYPE_CHECKING:
    from orchestrate.remote.copies import fetch, refresh, wait
    from orchestrate.remote.host import note_jobs, note_snapshot, serve_laptop
    from orchestrate.remote.launching import launch_for_api, launch_for_command
    from orchestrate.remote.subcommands import call_on_host, run_subcommand

__all__ = [
    "call_on_host",
    "fetch",
    "host_of",
    "is_local",
    "launch_for_api",
    "launch_for_command",
    "live_hosts",
    "note_jobs",
    "note_snapshot",
    "refresh",
    "run_subcommand",
    "serve_laptop",
    "stage_state",
    "statuses",
    "wait",
]

_MODULES = {
    "call_on_host": "subcommands",
    "fetch": "copies",
    "launch_for_api": "launching",
    "launch_for_command": "launching",
    "note_jobs": "host",
    "note_snapshot": "host",
    "refresh": "copies",
    "run_subcommand": "subcommands",
    "serve_laptop": "host",
    "wait": "copies",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"orchestrate.remote.{_MODULES[name]}"), name)
