"""Ctrl-C during start-up. Python drops a KeyboardInterrupt that strikes a destructor, and so may a program."""

import signal

_noted = False


def note_them() -> None:
    """Note each Ctrl-C, also in a background command, which a shell starts with SIGINT ignored."""

    def handle(*_: object) -> None:
        global _noted
        _noted = True
        raise KeyboardInterrupt

    signal.signal(signal.SIGINT, handle)


def raise_if_noted() -> None:
    if _noted:
        raise KeyboardInterrupt
