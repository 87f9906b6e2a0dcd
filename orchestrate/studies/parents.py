"""A new job's parent, and how `${parent_dir}` and `${parent:KEY}` get their values from it.

The values are written into the job's config when it is composed. So a job never depends on its parent's records later.
"""

import contextlib
import json
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import OmegaConfBaseException, UnsupportedInterpolationType

from orchestrate.launch.hydra import hydra_hooks
from orchestrate.launch.hydra.arguments import PARENT_VALUES
from orchestrate.runs.records import Identity, ParentVersion, Program
from orchestrate.util.configs import dotted, key_of, leaves, literal, quoted
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

PARENT_DIR = "parent_dir"
REFERENCE = re.compile(r"(?<!\\)\$\{\s*(?:parent_dir|parent:\s*(?P<key>[\w.\[\]-]+))\s*\}")
_FROM_ENVIRONMENT = re.compile(r"(?<!\\)(\$\{\s*)oc\.env\s*:")
_STAND_IN = "orchestrate.env"


class _EnvironmentReferences:
    """Stands in for `oc.env` while a value is resolved, and then puts the references back."""

    def __init__(self) -> None:
        self.texts: dict[str, str] = {}

    def stand_in(self, name: str, *default: Any) -> str:
        word = f"environment_{len(self.texts)}_reference"
        arguments = [name, *("null" if each is None else quoted(str(each)) for each in default)]
        self.texts[word] = f"${{oc.env:{','.join(arguments)}}}"
        return word

    def restored(self, value: Any) -> Any:
        text = json.dumps(value, default=str)
        for word, reference in self.texts.items():
            text = text.replace(word, json.dumps(reference)[1:-1])
        return json.loads(text)


@dataclass(frozen=True)
class Parent:
    dir: str
    config: dict[str, Any]  # Unresolved, as in the parent's identity.
    cwd: str  # The directory that the parent was launched from.
    labels: list[str] = field(default_factory=list)  # Tables show these, as in `parent.lr=0.1`.
    continues: bool = False  # The new job begins with a copy of its folder.
    overrides: list[str] = field(default_factory=list)
    version: ParentVersion | None = None

    def choices(self, typed: Sequence[str]) -> dict[str, str]:
        """Return the parent's own override for each config group that is `typed` as in `model=${parent:model}`.

        Hydra needs a group's choice before there is a config. A group is known by a word that has made a dict.
        """
        own = {key_of(override): override.partition("=")[2] for override in self.overrides}
        found = {}
        for override in typed:
            key = key_of(override)
            (left, _, value) = override.partition("=")
            is_group = isinstance(self.config.get(key), dict) and re.fullmatch(r"[\w./-]+", own.get(key, ""))
            if is_group and value.strip("'\"") == f"${{parent:{key}}}":
                found[key] = f"{left}={own[key]}"
        return found

    def is_read_by(self, child: Identity) -> bool:
        """Return whether the child's config leads to the parent's files, as `task.evaluate` does by a bare name."""
        task = child.config.get("task")
        evaluates = isinstance(task, dict) and bool(task.get("evaluate")) and not self.continues
        return evaluates or any(
            literal(self.dir) in str(value) for _, value in leaves([child.config, child.env], into_lists=True)
        )

    def value(self, key: str) -> Any:
        """Return a value as the parent had it, ready for a config. What came from the environment stays a reference.

        The parent's folder is known, but not what a resolver such as `now` gave it.
        """
        text = json.dumps(self.config).replace("${hydra:", "${hydra.")
        resolved = _as_text_in_config(self._resolved(key, text))
        if not _FROM_ENVIRONMENT.search(text):
            return resolved
        references = _EnvironmentReferences()
        with hydra_hooks.more_resolvers({_STAND_IN: references.stand_in}):
            found = self._resolved(key, _FROM_ENVIRONMENT.sub(rf"\1{_STAND_IN}:", text))
        if not references.texts:
            return resolved
        # A resolver such as `oc.decode` has worked on the stand-in, unless the result is still the parent's.
        with contextlib.suppress(OmegaConfBaseException):
            raw = [leaf for path, leaf in leaves(self.config, into_lists=True) if dotted(path) == key]
            for candidate in (references.restored(_as_text_in_config(found)), *raw):
                again: Any = OmegaConf.to_container(OmegaConf.create([candidate]), resolve=True)
                if repr(_as_text_in_config(again[0])) == repr(resolved):
                    return candidate
        raise Refused(
            f"${{parent:{key}}} is computed from the environment, so it may be a secret, and is not saved. "
            "Give the same interpolation that the parent has."
        )

    def _resolved(self, key: str, config_as_json: str) -> Any:
        runtime = {"output_dir": literal(self.dir), "cwd": literal(self.cwd)}
        config = OmegaConf.create(
            {"job_dir": literal(self.dir), **json.loads(config_as_json), "hydra": {"runtime": runtime}}
        )
        try:
            with hydra_hooks.only_standard_resolvers(hydras=[_STAND_IN]):
                found = OmegaConf.select(config, key, default=self, throw_on_missing=True)
                if OmegaConf.is_config(found):
                    found = OmegaConf.to_container(found, resolve=True, throw_on_missing=True)
        except OmegaConfBaseException as error:
            why = str(error).splitlines()[0]
            if isinstance(error, UnsupportedInterpolationType):
                why = f"what it got from a resolver is not on record ({why})"
            raise Refused(f"${{parent:{key}}} cannot be read from {self.dir}: {why}. Give the value itself.") from None
        if found is self:
            keys = (dotted(path) for path, _ in leaves(self.config, into_lists=True))
            raise Refused(f"${{parent:{key}}}: the config of {self.dir} has no such setting.{did_you_mean(key, keys)}")
        return found

    def bind(self, config: DictConfig, program: Program) -> bool:
        """Put the parent's values in the place of the references to them. Return whether there were any."""
        found = [
            (path, text) for path, text in leaves(OmegaConf.to_container(config), into_lists=True) if _refers(text)
        ]
        # A program that has such a key or such a resolver of its own keeps it.
        has_own_dir = PARENT_DIR in config.keys() and all(path != (PARENT_DIR,) for path, _ in found)  # noqa: SIM118
        has_own_resolver = OmegaConf.has_resolver("parent")

        def value_for(match: re.Match[str]) -> Any:
            if has_own_resolver if match["key"] else has_own_dir:
                return match[0]
            return self.value(match["key"]) if match["key"] else literal(self.dir)

        for (*above, name), text in found:
            node: Any = config
            for each in above:
                node = node[each]
            whole = REFERENCE.fullmatch(text)
            value = value_for(whole) if whole else REFERENCE.sub(lambda match: str(value_for(match)), text)
            try:
                with read_write(node):
                    node[name] = value
            except OmegaConfBaseException as error:
                raise Refused(f"{error.full_key} cannot be {text}: {str(error).splitlines()[0]}") from None
        in_arguments = program.kind == "script" and self._bind_arguments(config, program.argv)
        return bool(found or in_arguments)

    def _bind_arguments(self, config: DictConfig, arguments: list[str]) -> bool:
        """All of a launch's jobs share a script's arguments, so the config holds what the rank will fill in."""
        keys = [match["key"] for argument in arguments for match in REFERENCE.finditer(argument)]
        with open_dict(config):
            for key in keys:
                if key is None:
                    config.setdefault(PARENT_DIR, literal(self.dir))
                elif key not in config.get(PARENT_VALUES, {}):
                    config.setdefault(PARENT_VALUES, {})
                    config[PARENT_VALUES][key] = self.value(key)
        return bool(keys)


def is_needed(identity: Identity) -> bool:
    """Return whether the config refers to a parent, and not to a key or a resolver of the program's own."""
    has_own = PARENT_DIR in identity.config or OmegaConf.has_resolver("parent")
    return not has_own and any(_refers(value) for _, value in leaves([identity.config, identity.env], into_lists=True))


def _refers(value: Any) -> bool:
    return isinstance(value, str) and bool(REFERENCE.search(value))


def _as_text_in_config(value: Any) -> Any:
    """A value that has been resolved must not be resolved again."""
    if isinstance(value, dict):
        return {key: _as_text_in_config(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_as_text_in_config, value))
    return literal(value) if isinstance(value, str) else value
