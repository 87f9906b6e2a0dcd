"""All that the core calls of `--on`."""

from orchestrate.remote.arrival import note as note_arrival
from orchestrate.remote.commands import call, launch_for_api, place_for
from orchestrate.remote.copies import bring_home, refresh, wait
from orchestrate.remote.copy_state import home_of, host_of, statuses
from orchestrate.remote.routing import launch_elsewhere, serve_verb
from orchestrate.remote.serving import serve

__all__ = [
    "bring_home",
    "call",
    "home_of",
    "host_of",
    "launch_elsewhere",
    "launch_for_api",
    "note_arrival",
    "place_for",
    "refresh",
    "serve",
    "serve_verb",
    "statuses",
    "wait",
]
