"""Reads and writes a run folder's files: records as JSON, replaced atomically, and text."""

import contextlib
import dataclasses
import functools
import json
import os
import shutil
import types
import typing
import uuid
from enum import EnumMeta
from pathlib import Path
from typing import Any, TypeVar

from orchestrate.util.errors import Refused

R = TypeVar("R")


class Damaged(Refused):
    """A record is there, and cannot be understood."""


def read(kind: type[R], path: Path) -> R | None:
    """Return None if there is no such record. Fields that a later release added are passed over."""
    try:
        return _build(kind, json.loads(path.read_bytes()))  # type: ignore[no-any-return]
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, AttributeError, IsADirectoryError) as error:
        raise Damaged(f"{path} is damaged ({error}). Restore it from a copy.") from None


def read_if_whole(kind: type[R], path: Path) -> R | None:
    """Read a record that we can do without."""
    try:
        return read(kind, path)
    except Damaged:
        return None


def write(path: Path, record: Any) -> None:
    write_bytes(path, json.dumps(dataclasses.asdict(record), indent=1).encode())


def write_bytes(path: Path, data: bytes) -> None:
    """Readers see the old content or the new, never a part."""
    temporary = path.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        temporary.write_bytes(data)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def try_write(path: Path, record: Any) -> bool:
    """Return whether the record was written. Some processes must carry on when the disk is full, or not theirs."""
    try:
        write(path, record)
    except OSError:
        return False
    return True


def is_disk_full(path: Path, margin: int) -> bool:
    try:
        usage = shutil.disk_usage(path)
    except OSError:
        return False
    return usage.total > 0 and usage.free < margin


def append(path: Path, text: str) -> None:
    with contextlib.suppress(OSError), path.open("a", encoding="utf-8", errors="backslashreplace") as file:
        file.write(text + "\n")


def tail(path: Path, lines: int = 12) -> str:
    try:
        with path.open("rb") as file:
            file.seek(max(0, file.seek(0, os.SEEK_END) - 8192))
            text = file.read().decode(errors="backslashreplace")
    except OSError:
        return ""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.strip().split("\n")[-lines:])


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    """Return each field's record or enum class, or None where JSON's own value will do."""
    found = {}
    for name, hint in typing.get_type_hints(kind).items():
        inner = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
        found[name] = inner if dataclasses.is_dataclass(inner) or isinstance(inner, EnumMeta) else None
    return found


def _build(kind: Any, value: Any) -> Any:
    if not dataclasses.is_dataclass(kind):
        return kind(value)
    fields = _field_types(kind)  # type: ignore[arg-type]
    return kind(  # type: ignore[operator]
        **{
            name: _build(fields[name], item) if fields[name] and item is not None else item
            for name, item in value.items()
            if name in fields
        }
    )
