"""One audit hook whose listener can be changed and removed, as a hook itself cannot."""

import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

Listener = Callable[[str, tuple[Any, ...], FrameType], None]

_listeners: dict[str, Listener] = {}
_is_installed = False


def listen(events: Collection[str], listener: Listener) -> None:
    """The listener also gets the frame that has caused the event."""
    global _is_installed
    _listeners.update(dict.fromkeys(events, listener))
    if not _is_installed:
        _is_installed = True
        sys.addaudithook(_hook)


def stop_listening() -> None:
    _listeners.clear()


def _hook(event: str, arguments: tuple[Any, ...], listeners: dict[str, Listener] = _listeners) -> None:
    """Python calls this until its very end, when the module's globals are gone."""
    if event in listeners:
        listeners[event](event, arguments, sys._getframe(1))
