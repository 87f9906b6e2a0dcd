"""What a worker gets in place of a variable that is not sent to it."""

import threading
from typing import Any, NoReturn


class FreshLock:
    """Arrives as an open lock: the thread that may hold this one is not in the worker."""

    def __init__(self, kind: str) -> None:
        self._kind = kind

    def __reduce__(self) -> Any:
        return _new_lock, (self._kind,)


def _new_lock(kind: str) -> Any:
    return getattr(threading, kind)()


class NotSent:
    def __init__(self, name: str) -> None:
        self._name = name

    def __reduce__(self) -> Any:
        return NotSent, (self._name,)

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise RuntimeError(
            f"{self._name} was not sent to this loader worker, whose code does not name it. "
            "Make it an attribute of the dataset, or set hydra.launcher.start_method=fork."
        )

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        self._refuse()

    __call__ = __getitem__ = __iter__ = __len__ = __bool__ = __eq__ = __str__ = __contains__ = _refuse
