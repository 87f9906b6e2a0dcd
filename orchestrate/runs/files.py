"""Reads and writes a run folder's files: records as JSON, replaced atomically, and text."""

import contextlib
import dataclasses
import errno
import fcntl
import functools
import json
import mmap
import os
import re
import shutil
import stat
import time
import types
import typing
import uuid
from collections.abc import Callable, Mapping
from enum import EnumMeta
from pathlib import Path
from typing import IO, Any, TypeVar

from orchestrate.util import file_descriptors, system
from orchestrate.util.errors import Refused

R = TypeVar("R")


class Damaged(Refused):
    """A record is there, and cannot be understood."""


def read(kind: type[R], path: Path) -> R | None:
    """Return None if there is no such record. Fields that a later release added are passed over."""
    try:
        return decode(kind, json.loads(read_bytes(path)))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (ValueError, TypeError, AttributeError, IsADirectoryError) as error:
        raise Damaged(f"{path} is damaged ({error}). Restore it from a copy.") from None


def decode(kind: type[R], value: Any) -> R:
    """Build a record from its JSON."""
    return _build(kind, value)  # type: ignore[no-any-return]


def decode_lines(kind: type[R], text: str | bytes) -> list[R]:
    """Return the record on each whole line. One may still be being written, or two hosts may have appended at once."""
    found = []
    for line in text.splitlines():
        with contextlib.suppress(ValueError, TypeError, AttributeError):
            found.append(decode(kind, json.loads(line)))
    return found


def read_bytes(path: str | Path, offset: int = 0, most: int | None = None) -> bytes:
    """Read a file as it is on the server. A client may remember its size, or a handle that has been replaced."""

    def once() -> bytes:
        with open(path, "rb", buffering=0) as file:
            file_descriptors.refresh_attributes(file.fileno())
            size = file.seek(0, os.SEEK_END) - offset
            return os.pread(file.fileno(), size if most is None else min(size, most), offset) if size > 0 else b""

    return _despite_stale_handles(once)


def read_unnoticed(path: str | Path, most: int = 0) -> bytes:
    """Read a file of the project through a memory map, which inotify does not report.

    A live job's guard would otherwise have to take the read for one by that job's shell.
    """
    with open(path, "rb", buffering=0) as file:
        if system.IS_LINUX:
            file_descriptors.refresh_attributes(file.fileno())
            with (
                contextlib.suppress(OSError, ValueError),  # The file is empty, or its file system maps none.
                mmap.mmap(file.fileno(), most, access=mmap.ACCESS_READ) as mapped,
                open(file_descriptors.memory_file(), "w+b", buffering=0) as copy,
            ):
                # The kernel does the copying. We would die of SIGBUS if an editor cut the file short meanwhile.
                if copy.write(mapped) == len(mapped):
                    return os.pread(copy.fileno(), len(mapped), 0)
        return file.read(most or -1)


def listing(folder: Path, pattern: str = r"[^.].*") -> list[str]:
    """Return the names that match. Anything else is a stray file, such as a user's backup.

    Open a name only once this has shown it: NFS remembers for 30 s and more that a name did not exist.
    """
    try:
        return list(filter(re.compile(pattern).fullmatch, _despite_stale_handles(lambda: os.listdir(folder))))
    except (FileNotFoundError, NotADirectoryError):
        return []


def is_listed(path: Path) -> bool:
    """Return whether the path exists, without making NFS remember it as missing."""
    return path.name in listing(path.parent, "(?s).+")


def _despite_stale_handles(action: Callable[[], R]) -> R:
    for pause in (0, 0.1, 0.5, 1, 2):
        try:
            return action()
        except OSError as error:
            if error.errno != errno.ESTALE:
                raise
        time.sleep(pause)
    return action()


def read_if_whole(kind: type[R], path: Path) -> R | None:
    """Read a record that we can do without."""
    try:
        return read(kind, path)
    except Damaged:
        return None


def modified(path: Path) -> float:
    """Return when a file was last written or touched, as the server has it, or 0 if it is gone."""
    try:
        with open(path, "rb", buffering=0) as file:
            file_descriptors.refresh_attributes(file.fileno())
            return os.fstat(file.fileno()).st_mtime
    except OSError:
        return 0


def encode(record: Any) -> bytes:
    """Bytes are taken as encoded already."""
    return record if isinstance(record, bytes) else json.dumps(record, indent=1, default=_fields_of).encode()


def _fields_of(record: Any) -> dict[str, Any]:
    return {field.name: getattr(record, field.name) for field in dataclasses.fields(record)}


def write(path: Path, record: Any) -> None:
    write_bytes(path, encode(record))


def write_new(path: str | Path, data: bytes, mode: int) -> None:
    """Make a file that at no moment has more than these permissions, nor more than the umask allows."""
    with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode), "wb") as file:
        file.write(data)


def write_bytes(path: Path, data: bytes, staging: Path | None = None, mode: int = 0o666) -> None:
    """Readers see the old content or the new, never a part. It is written in the folder `staging`, or beside `path`."""
    temporary = _temporary(staging or path.parent)
    try:
        write_new(temporary, data, mode)
        temporary.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            temporary.unlink()
        raise


def create(path: Path, record: Any, staging: Path | None = None) -> bool:
    """Write a record as `write_bytes` does, unless the name is taken. Return whether it was written."""
    temporary = _temporary(staging or path.parent)
    try:
        temporary.write_bytes(encode(record))
        os.link(temporary, path)
    except FileExistsError:
        return temporary.stat().st_nlink > 1  # NFS may send a request twice, and report the second.
    except OSError as error:
        if error.errno not in (errno.EPERM, errno.ENOTSUP, errno.ENOSYS):
            raise
        return _create_without_links(temporary, path)
    finally:
        with contextlib.suppress(OSError):
            temporary.unlink()
    return True


def _create_without_links(temporary: Path, path: Path) -> bool:
    """On a file system without hard links, a reader may see the record empty for a moment."""
    try:
        path.touch(exist_ok=False)
    except FileExistsError:
        return False
    temporary.replace(path)
    return True


def create_folder(path: Path, contents: Mapping[str, Any]) -> bool:
    """Make a folder with these records in one step, unless one that holds anything is there. Return whether it did.

    None stands for an empty file or, under a name that ends in a slash, an empty folder.
    """
    temporary = _temporary(path.parent)
    try:
        temporary.mkdir()
        for name, record in contents.items():
            (temporary / os.path.dirname(name)).mkdir(exist_ok=True)
            if not name.endswith("/"):
                (temporary / name).write_bytes(b"" if record is None else encode(record))
        temporary.rename(path)
    except OSError as error:
        shutil.rmtree(temporary, ignore_errors=True)
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        return False
    return True


def _temporary(folder: Path) -> Path:
    return folder / f".{uuid.uuid4().hex}.tmp"


def flock(file: int | IO[Any], is_shared: bool = False, wait: bool = True) -> bool:
    """Lock an open file until it is closed, against this host's processes. Return False if it is taken."""
    try:
        fcntl.flock(file, (fcntl.LOCK_SH if is_shared else fcntl.LOCK_EX) | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True


def is_owners_alone(mode: int) -> bool:
    return not mode & (stat.S_IRGRP | stat.S_IROTH)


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


def tail(path: Path, lines: int = 12, start: int = 0) -> str:
    """Return the last lines, but none from before the byte `start`."""
    try:
        with path.open("rb") as file:
            file.seek(max(start, file.seek(0, os.SEEK_END) - 700 * lines))
            text = file.read().decode(errors="backslashreplace")
    except OSError:
        return ""
    return "\n".join(line.rstrip("\r").rpartition("\r")[2] for line in text.strip().split("\n")[-lines:])


@functools.cache
def _field_types(kind: type) -> dict[str, Any]:
    """Return each field's record or enum class, or its list of records, or None where JSON's own value will do."""
    found = {}
    for name, hint in typing.get_type_hints(kind).items():
        inner = typing.get_args(hint)[0] if isinstance(hint, types.UnionType) else hint
        item = typing.get_args(inner)[0] if typing.get_origin(inner) is list else inner
        found[name] = inner if dataclasses.is_dataclass(item) or isinstance(inner, EnumMeta) else None
    return found


def _build(kind: Any, value: Any) -> Any:
    if typing.get_origin(kind) is list:
        return [_build(typing.get_args(kind)[0], item) for item in value]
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
