"""Replaces the functions through which Python reads a file or a folder, and listens for writes and new programs."""

from __future__ import annotations

import _io
import builtins
import io
import os
import posix
import sys
from _frozen_importlib_external import SourceFileLoader  # `importlib.machinery` is not loaded yet.

from .choices import RUN, Choices

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Iterator
    from types import CodeType
    from typing import Any

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
# For each audit event that changes files, the places of its paths among its arguments, each with that of its `dir_fd`.
_CHANGES = {
    "os.remove": [(0, 1)],
    "os.rmdir": [(0, 1)],
    "os.rename": [(0, 2), (1, 3)],
    "os.link": [(1, 3)],
    "os.symlink": [(1, 2)],
}
# For each audit event that starts a program, the place of its command line.
_STARTS = {"subprocess.Popen": 1, "os.system": 0, "os.exec": 1, "os.posix_spawn": 1}
_KEEP_THEIR_OWN = ("tokenize", "pathlib", "glob")  # Modules that bind the functions at import, or in classes.
_os_open = os.open


def install(choices: Choices) -> None:
    replacements = {
        io.open: _Replacement(io.open, _open, choices),
        os.open: _Replacement(os.open, _open_descriptor, choices),
        os.stat: _Replacement(os.stat, _stat_or_access, choices),
        os.lstat: _Replacement(os.lstat, _stat_or_access, choices),
        os.access: _Replacement(os.access, _stat_or_access, choices),
        os.listxattr: _Replacement(os.listxattr, _stat_or_access, choices),  # `shutil.copy2` calls it.
        os.listdir: _Replacement(os.listdir, _listdir, choices),
        os.scandir: _Replacement(os.scandir, _scandir, choices),
    }
    owners: list[Any] = [builtins, io, _io, os, posix]  # The import system calls those of `_io` and `posix`.
    for module in filter(None, map(sys.modules.get, _KEEP_THEIR_OWN)):
        classes = [each for each in vars(module).values() if isinstance(each, type)]
        owners += [module, *(each for each in classes if each.__module__ == module.__name__)]
    for owner in owners:
        for name, value in list(vars(owner).items()):
            function = value.__func__ if isinstance(value, staticmethod) else value
            if isinstance(function, (type(len), _Replacement)) and function in replacements:
                setattr(owner, name, replacements[function])
    for supported in (os.supports_dir_fd, os.supports_fd, os.supports_follow_symlinks, os.supports_effective_ids):
        supported.update([new for old, new in replacements.items() if old in supported])
    _load_code_from_copies(choices)
    sys.addaudithook(_listener(choices))
    sys.path_importer_cache.clear()


class _Replacement:
    """Unlike a function, and like the built-in that it replaces, it does not become a method within a class."""

    def __init__(self, original: Any, call: Callable[..., Any], choices: Choices) -> None:
        for name in ("__module__", "__name__", "__qualname__", "__doc__"):
            setattr(self, name, getattr(original, name))
        self.__wrapped__ = original
        self._call = call
        self._choices = choices
        self._is_finalizing = sys.is_finalizing

    def __call__(self, *args: Any, **options: Any) -> Any:
        if self._is_finalizing():  # The globals of these modules may be gone.
            return self.__wrapped__(*args, **options)
        return self._call(self._choices, self.__wrapped__, *args, **options)

    def __reduce__(self) -> str:
        return str(self.__wrapped__.__name__)


def _open(choices: Choices, original: Any, /, file: Any, mode: Any = "r", *args: Any, **options: Any) -> Any:
    only_reads = isinstance(mode, str) and not mode.strip("rbt")
    has_opener = len(args) > 5 or options.get("opener")
    copy = choices.to_read(file) if only_reads and not has_opener else None
    if copy:  # With an opener, the file object keeps the name that it was asked for.
        options["opener"] = lambda _, flags: _instead(file, _os_open, copy, flags)
    return original(file, mode, *args, **options)


def _open_descriptor(choices: Choices, original: Any, /, path: Any, flags: Any, *args: Any, **options: Any) -> Any:
    only_reads = isinstance(flags, int) and not flags & _WRITING
    copy = choices.to_read(path) if only_reads and options.get("dir_fd") is None else None
    if copy and not os.path.isdir(copy):  # Files may be written through a folder's descriptor.
        return _instead(path, original, copy, flags, *args, **options)
    return original(path, flags, *args, **options)


def _stat_or_access(choices: Choices, original: Any, /, path: Any, *args: Any, **options: Any) -> Any:
    entry = choices.entry(path) if options.get("dir_fd") is None else None
    if entry is None:
        return original(path, *args, **options)
    try:
        found = original(path, *args, **options)
        if entry.seems_unchanged() and not entry.is_added:  # The file may change at any moment, so this comes last.
            return found
    except (FileNotFoundError, NotADirectoryError):
        if entry.is_added:
            raise
    copy = choices.copy_of(path)
    return _instead(path, original, copy, *args, **options) if copy else original(path, *args, **options)


def _instead(path: Any, function: Any, copy: str, *args: Any, **options: Any) -> Any:
    """Call the function on the copy. An error names the path that the program knows."""
    try:
        return function(copy, *args, **options)
    except OSError as error:
        error.filename = os.fspath(path)
        if isinstance(error, FileNotFoundError):
            error.strerror = "No such file when the job was launched"
        raise


def _listdir(choices: Choices, original: Any, /, path: Any = None) -> Any:
    folder = _in_snapshot(choices, path)
    if folder is None:
        return original(path)
    return choices.listing(folder, _unless_gone(choices, original, folder))


def _scandir(choices: Choices, original: Any, /, path: Any = None) -> Any:
    folder = _in_snapshot(choices, path)
    if folder is None:
        return original(path)
    present = {entry.name: entry for entry in _unless_gone(choices, original, folder)}
    names = choices.listing(folder, list(present))
    return _Entries([present.get(name) or _RemovedEntry(folder, name) for name in names])


def _unless_gone(choices: Choices, list_folder: Any, folder: str) -> list[Any]:
    try:
        return list(list_folder(folder))
    except (FileNotFoundError, NotADirectoryError):
        if not choices.copy_of(folder):  # The job itself has removed it.
            raise
        return []


def _in_snapshot(choices: Choices, path: Any) -> str | None:
    """Return the folder as text, if the snapshot has it."""
    folder = "." if path is None else path
    if isinstance(folder, os.PathLike):
        folder = os.fspath(folder)
    if isinstance(folder, str) and folder and "\0" not in folder and choices.snapshot.names_in(folder) is not None:
        return folder
    return None


class _Entries:
    """Stands for the iterator that `os.scandir` returns."""

    def __init__(self, entries: list[Any]) -> None:
        self._entries = iter(entries)

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        return next(self._entries)

    def __enter__(self) -> _Entries:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._entries = iter([])


class _RemovedEntry:
    """Stands for the `os.DirEntry` of something that only the snapshot still has."""

    def __init__(self, folder: str, name: str) -> None:
        self.name = name
        self.path = os.path.join(folder, name)

    def __fspath__(self) -> str:
        return self.path

    def stat(self, *, follow_symlinks: bool = True) -> os.stat_result:
        return os.stat(self.path)

    def inode(self) -> int:
        return self.stat().st_ino

    def is_dir(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isdir(self.path)

    def is_file(self, *, follow_symlinks: bool = True) -> bool:
        return os.path.isfile(self.path)

    def is_symlink(self) -> bool:
        return False

    def is_junction(self) -> bool:
        return False


def _load_code_from_copies(choices: Choices) -> None:
    """Bytecode is cached beside the copy. The project's own cache takes an edit within the same second for none."""
    get_code = SourceFileLoader.get_code

    def get_code_as_launched(loader: Any, fullname: str) -> CodeType | None:
        path = loader.get_filename(fullname)
        copy = choices.to_read(path)
        if not copy:
            choices.note_import(path)
            return get_code(loader, fullname)
        if type(loader) is not SourceFileLoader:  # Another loader may change the code, as a type checker's does.
            return loader.source_to_code(loader.get_data(path), path)  # type: ignore[no-any-return]
        code = get_code(SourceFileLoader(fullname, copy), fullname)
        return code and _renamed(code, path)

    SourceFileLoader.get_code = get_code_as_launched  # type: ignore[assignment, method-assign]


def _renamed(code: CodeType, path: str) -> CodeType:
    constants = [_renamed(each, path) if isinstance(each, type(code)) else each for each in code.co_consts]
    return code.replace(co_filename=path, co_consts=tuple(constants))


def _listener(choices: Choices) -> Callable[[str, tuple[Any, ...]], None]:
    """Return the audit hook. Python calls it even for each `id()`, and until its very end."""
    events = {"open", "import", "ctypes.dlopen", *_CHANGES, *_STARTS}
    is_finalizing = sys.is_finalizing

    def listen(event: str, arguments: tuple[Any, ...]) -> None:
        if event in events and not is_finalizing():
            _heed(choices, event, arguments)

    return listen


def _heed(choices: Choices, event: str, arguments: tuple[Any, ...]) -> None:
    if event == "open":
        if arguments[2] & _WRITING:
            choices.note_write(arguments[0])
    elif event == "import":  # Only a compiled module's event has its file. It cannot be copied, but is checked.
        choices.to_read(arguments[1])
    elif event == "ctypes.dlopen":
        choices.to_read(arguments[0])
    elif event in _CHANGES:
        for place, folders_place in _CHANGES[event]:
            path = arguments[place]
            folder = arguments[folders_place]
            if folder >= 0:
                path = os.path.join(os.readlink(f"/proc/self/fd/{folder}"), os.fsdecode(path))
            choices.note_write(path)
    else:
        command = arguments[_STARTS[event]]
        words = command if isinstance(command, (list, tuple)) else [command]
        choices.ask(RUN, *(os.fsdecode(word) for word in words if isinstance(word, (str, bytes, os.PathLike))))
