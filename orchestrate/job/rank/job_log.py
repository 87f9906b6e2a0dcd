"""Runs in the rank: lets all ranks of a Hydra job write to its one log file, without losing each other's lines."""

import contextlib
import fcntl
import functools
import logging
from collections.abc import Callable
from typing import Any

from omegaconf import DictConfig, OmegaConf


def append_only(config: DictConfig) -> None:
    """With mode `w`, each rank would empty the file, and then write over the others' lines."""
    if not OmegaConf.select(config, "hydra.job_logging.handlers"):
        return
    for handler in config.hydra.job_logging.handlers.values():
        if handler and "filename" in handler and handler.get("mode") in ("w", "wt", "w+"):
            handler.mode = "a"


def lock_each_write() -> None:
    """On NFS, hosts that append to one file overwrite each other, unless each holds a lock as it writes."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    for handler in handlers:
        if isinstance(handler, logging.FileHandler):
            handler.emit = functools.partial(_emit, handler, handler.emit)  # type: ignore[method-assign]


def _emit(handler: logging.FileHandler, emit: Callable[[Any], None], record: logging.LogRecord) -> None:
    stream = handler.stream
    _lock(stream, fcntl.LOCK_EX)
    try:
        emit(record)
    finally:
        _lock(stream, fcntl.LOCK_UN)


def _lock(stream: Any, operation: int) -> None:
    # The file system may have no locks, and the handler may have yet to open its file, or have closed it.
    with contextlib.suppress(OSError, TypeError, ValueError):
        fcntl.lockf(stream, operation)
