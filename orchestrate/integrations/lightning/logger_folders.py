"""Lets a resumed fit write into the folders of its loggers' earlier versions.

Lightning has opened new versions before it can be known whether the fit is the one that was interrupted.
`ModelCheckpoint` keeps its files there, and forgets its best model if that folder changes.
"""

import contextlib
import os
import weakref
from pathlib import Path
from typing import Any

from orchestrate.runs import files

_MADE_AT_SETUP = r"hparams\.yaml|events\.out\.tfevents\..*"
_numbered: "weakref.WeakSet[Any]" = weakref.WeakSet()  # Lightning has chosen the versions of these loggers.


def note_numbering(original: Any, logger: Any) -> Any:
    _numbered.add(logger)
    return original(logger)


def unused(trainer: Any) -> list[Any]:
    """Return the loggers that have written nothing so far."""
    return [logger for logger in trainer.loggers if getattr(logger, "_experiment", True) is None]


def folders(trainer: Any) -> list[str]:
    """Return where the fit's checkpoints go, less any version that changes from attempt to attempt."""
    found = [str(getattr(saver, "dirpath", "")) for saver in trainer.checkpoint_callbacks]
    found += [logger.log_dir for logger in trainer.loggers if _has_folder(logger)]
    for name in filter(None, map(_version_of_this_attempt, trainer.loggers)):
        found = [_with_part_replaced(folder, name, "") for folder in found]
    return [trainer.default_root_dir, *found]


def capture(trainer: Any) -> list[dict[str, Any]]:
    """A `CSVLogger` deletes the table that it finds in its folder, so that is kept too."""
    states = []
    for logger in trainer.loggers:
        state = {"folder": _version_of_this_attempt(logger), "version": getattr(logger, "_version", None)}
        writer: Any = getattr(logger, "_experiment", None)
        if hasattr(writer, "metrics_keys") and os.path.isfile(writer.metrics_file_path):
            state |= {"table": files.read_bytes(writer.metrics_file_path), "columns": writer.metrics_keys}
        states.append(state)
    return states


def restore(trainer: Any, states: list[dict[str, Any]], unused_loggers: list[Any]) -> None:
    """Rank 0 alone has loggers that write, so its versions and folders count."""
    for logger, state in zip(trainer.loggers, states, strict=False):
        old, new, version = trainer.strategy.broadcast(
            (state["folder"], _version_of_this_attempt(logger), state["version"])
        )
        if old and new and old != new:
            for saver in trainer.checkpoint_callbacks:
                if getattr(saver, "dirpath", None):
                    saver.dirpath = _with_part_replaced(str(saver.dirpath), new, old)
            if _has_folder(logger):
                _move(logger, version, is_unused=logger in unused_loggers and trainer.is_global_zero)
        if "table" in state:
            writer = logger.experiment
            files.write_bytes(Path(writer.metrics_file_path), state["table"])
            writer.metrics_keys = state["columns"]


def _move(logger: Any, version: int, is_unused: bool) -> None:
    opened = Path(logger.log_dir)
    writer = logger._experiment
    logger._version = version
    if hasattr(writer, "metrics_keys"):
        writer.log_dir = logger.log_dir
        writer.metrics_file_path = os.path.join(logger.log_dir, writer.NAME_METRICS_FILE)
        writer._fs.makedirs(logger.log_dir, exist_ok=True)
    elif writer is not None:
        writer.close()
        logger._experiment = None
    names = files.listing(opened, "(?s).+")
    is_of_this_fit = is_unused and logger in _numbered and names == files.listing(opened, _MADE_AT_SETUP)
    if is_of_this_fit:
        with contextlib.suppress(OSError):
            for name in names:
                (opened / name).unlink()
            opened.rmdir()


def _has_folder(logger: Any) -> bool:
    return hasattr(logger, "_get_next_version")


def _version_of_this_attempt(logger: Any) -> str | None:
    """Return the name of the version's folder, unless the program has chosen that. A tracker's is its run's id."""
    version = logger.version
    if not _has_folder(logger):
        return None if version is None else str(version)
    if logger in _numbered or str(version) == os.environ.get("SLURM_JOB_ID"):
        return f"version_{version}"
    return None


def _with_part_replaced(path: str, old: str, new: str) -> str:
    before, found, after = f"{path}/".rpartition(f"/{old}/")
    if found:
        return f"{before}/{new}/{after}".removesuffix("/")
    return path
