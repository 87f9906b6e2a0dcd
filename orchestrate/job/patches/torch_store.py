"""Runs in the store's process: gets torch's `TCPStore` without the rest of torch.

The class is compiled code. Torch's Python modules are two thirds of its import, and the ranks need the cores then.
"""

import sys
from collections.abc import Callable
from types import ModuleType

from orchestrate.util import patching


class _Found(BaseException):
    """Cuts the import of torch short."""

    def __init__(self, store_class: Callable[..., object]) -> None:
        self.store_class = store_class


def load() -> Callable[..., object]:
    """Return the class. This process cannot import torch afterwards.

    The import begins as usual, because only torch knows which libraries its build has to load first.
    """
    patching.after_import("torch._C", lambda: patching.attempt("the quick start of its store", _stop_with_store))
    try:
        from torch.distributed import TCPStore
    except _Found as found:
        return found.store_class
    return TCPStore


def _stop_with_store() -> None:
    compiled = sys.modules["torch._C"]
    define_classes = compiled._c10d_init
    # The function imports this module, but has no use for it.
    sys.modules["torch.distributed"] = ModuleType("torch.distributed")
    define_classes()
    raise _Found(compiled._distributed_c10d.TCPStore)
