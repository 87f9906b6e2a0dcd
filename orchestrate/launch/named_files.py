"""Tells which files a launch names, in its own words or in Hydra's defaults lists. It composes and imports nothing."""

import contextlib
import fnmatch
import os
import re
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path
from typing import Any

from orchestrate.runs import files

_YAML = (".yaml", ".yml")
_WORD = re.compile(r"[^\s=,@'\"\[\](){}]+")


def files_in(words: Iterable[str], cwd: str) -> set[Path]:
    """Return the files that these arguments or overrides name, as `FILE`, `key=FILE`, `key=[FILE,FILE]` or `@FILE`."""
    parts = {part for word in words for part in (word, word.partition("=")[2], *_WORD.findall(word)) if part}
    return {Path(path) for part in parts if os.path.isfile(path := os.path.normpath(os.path.join(cwd, part)))}


def composed(withheld: Collection[Path], others: Collection[Path], words: Iterable[str]) -> set[Path]:
    """Return those of the `withheld` configs that the launch's `words` choose, or a defaults list of the project."""
    candidates = {path for path in withheld if path.suffix in _YAML}
    if not candidates:
        return set()
    found: set[Path] = set()
    patterns = {pattern for word in words for pattern in _chosen_by(word)}
    unread = [path for path in others if path.suffix in _YAML]
    while True:
        patterns.update(pattern for path in unread for pattern in _in_defaults(path))
        unread = [path for path in candidates - found if _matches(path, patterns)]
        if not unread:
            return found
        found.update(unread)


def _matches(path: Path, patterns: Collection[str]) -> bool:
    return any(fnmatch.fnmatchcase(str(path.with_suffix("")), pattern) for pattern in patterns)


def _chosen_by(override: str) -> Iterator[str]:
    key, _, values = override.partition("=")
    if key == "--config-name":
        yield _pattern("*", values)
    elif group := key.lstrip("+").partition("@")[0]:
        options = ["*"] if "glob(" in values or "${" in values else _WORD.findall(values)
        yield from (_pattern(f"*/{group}", option) for option in options)


def _in_defaults(path: Path) -> Iterator[str]:
    for entry in _defaults_of(path):
        if isinstance(entry, str):
            yield _pattern(_folder(path, entry), entry.partition("@")[0])
        elif isinstance(entry, dict):
            for key, options in entry.items():
                group = str(key).split()[-1].partition("@")[0]  # `optional` and `override` come before it.
                for option in options if isinstance(options, list) else [options]:
                    yield _pattern(f"*/{group.lstrip('/')}", str(option))


def _folder(config: Path, entry: str) -> str:
    """An entry that begins with a slash is relative to the root of the configs, which we do not know."""
    return "*" if entry.startswith("/") else str(config.parent).replace("[", "[[]")


def _pattern(folder: str, option: str) -> str:
    option = re.sub(r"\$\{.*\}", "*", option.lstrip("/"))
    return f"{folder}/{option.removesuffix('.yaml').removesuffix('.yml')}"


def _defaults_of(path: Path) -> list[Any]:
    import yaml

    text = files.read_unnoticed(path)
    if b"defaults" in text:
        with contextlib.suppress(
            yaml.YAMLError, ValueError, AttributeError, TypeError
        ):  # The file is no config of Hydra's.
            return list(yaml.safe_load(text).get("defaults"))
    return []
