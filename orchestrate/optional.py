"""The optional packages, as the core sees them. Each is registered here by one line, and imported at its first use.

The core calls, say, `optional.studies.Growth`, and knows nothing of a package but its `interface.py`.
"""

import importlib
from types import ModuleType
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from orchestrate.checks import interface as checks
    from orchestrate.integrations import interface as integrations
    from orchestrate.remote import interface as remote
    from orchestrate.studies import interface as studies

__all__ = ["checks", "integrations", "remote", "studies"]


def __getattr__(name: str) -> ModuleType:
    if name not in __all__:
        raise AttributeError(name)
    return importlib.import_module(f"orchestrate.{name}.interface")
