"""All that the core calls of the integrations. It stays light, as every rank and supervisor imports it."""

from orchestrate.integrations.attach import attach
from orchestrate.integrations.trackers.sending import Sending

__all__ = ["Sending", "attach", "run_sender"]


def run_sender(*arguments: str) -> int:
    from orchestrate.integrations.trackers import sender

    return sender.main(*arguments)
