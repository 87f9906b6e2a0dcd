"""Changes other libraries in a way that fails soft. docs/reference/architecture.md lists the patches."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_turned_off: set[str] = set()


def turn_off(names: Iterable[str]) -> None:
    """Take the names in `hydra.launcher.patches_off`."""
    _turned_off.update(names)


def is_on(name: str) -> bool:
    return name not in _turned_off


def attempt(feature: str, install: Callable[[], object], name: str = "") -> bool:
    """Apply a patch, and return whether that worked. `feature` names what the user goes without if it did not.

    `install` must look up all that it needs before it replaces anything, so that a failure leaves nothing half done.
    """
    if not is_on(name):
        return False
    try:
        install()
    except Exception as error:  # A library whose internals have moved may raise anything.
        _warn_once(feature, f"{type(error).__name__}: {error}")
        return False
    return True


@functools.cache
def _warn_once(feature: str, cause: str) -> None:
    print(f"warning: this job runs without {feature}, as a library has changed ({cause})", file=sys.stderr)


def replace(owner: Any, name: str, replacement: Any) -> Callable[[], None]:
    """Replace an attribute, and return the function that undoes that. A later replacement by others stays."""
    original = getattr(owner, name)
    setattr(owner, name, replacement)

    def undo() -> None:
        if vars(owner).get(name) is replacement:
            setattr(owner, name, original)

    return undo


@contextlib.contextmanager
def patched(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    """Replace an attribute for a while."""
    undo = replace(owner, name, replacement)
    try:
        yield
    finally:
        undo()


def wrap_all(wrappers: Iterable[tuple[Any, str, Callable[..., Any]]]) -> None:
    """Each entry is an owner, the name of its function, and a wrapper that gets the original before the arguments.

    All are looked up first, so that a library which lacks one is left as it was.
    """
    found = [(owner, name, _wrapped(getattr(owner, name), wrapper)) for owner, name, wrapper in wrappers]
    for owner, name, function in found:
        setattr(owner, name, function)


def _wrapped(original: Callable[..., Any], wrapper: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def function(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return function


def _others_find(finder: Any, name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    later = sys.meta_path[sys.meta_path.index(finder) + 1 :]
    specs = (other.find_spec(name, path) for other in later if hasattr(other, "find_spec"))
    return next(filter(None, specs), None)


def after_import(name: str, action: Callable[[], object]) -> None:
    """Act once a module has been imported. The program may want to set variables first, so we do not import it."""
    if name in sys.modules:
        action()
    else:
        sys.meta_path.insert(0, _AroundImport(name, contextlib.nullcontext, action))


def during_import(name: str, context: Callable[[], AbstractContextManager[object]]) -> None:
    """Have a module imported within that context, if the program comes to import it."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _AroundImport(name, context, lambda: None))


def cancel_after_import() -> None:
    sys.meta_path[:] = [each for each in sys.meta_path if not isinstance(each, _AroundImport)]


def remove_import_hooks() -> None:
    """Remove every finder of our package. Python keeps this list past its last collection, with all that it leads to.

    A finder would so keep `typing` alive, say, and the program's objects in its caches would be finalized too late.
    """
    sys.meta_path[:] = [each for each in sys.meta_path if type(each).__module__.partition(".")[0] != "orchestrate"]


class _AroundImport:
    def __init__(
        self, name: str, context: Callable[[], AbstractContextManager[object]], action: Callable[[], object]
    ) -> None:
        self._name = name
        self._context = context
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: object = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        spec = _others_find(self, name, path)
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def exec_module(module: ModuleType) -> None:
            with self._context():
                execute(module)
            sys.meta_path.remove(self)
            self._action()

        spec.loader.exec_module = exec_module  # type: ignore[method-assign]
        return spec
