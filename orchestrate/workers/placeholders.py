"""What a worker gets in place of a variable that is not sent to it."""

import threading
from typing import Any, NoReturn

from orchestrate.job.patches import python_hooks
from orchestrate.workers.variables import LOCKS


def reduce_as_new(obj: Any) -> Any:
    """Return a reduction to an open lock or a new thread pool, or None if `obj` is neither.

    The threads that hold the rank's locks and serve its pools do not exist in a worker.
    """
    if isinstance(obj, LOCKS):
        return _new_lock, (isinstance(obj, LOCKS[1]),)
    if isinstance(obj, threading.Thread):
        return NotSent, (f"the thread {obj.name}",)
    return python_hooks.reduce_thread_pool(obj)


def _new_lock(is_reentrant: bool) -> Any:
    return threading.RLock() if is_reentrant else threading.Lock()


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
