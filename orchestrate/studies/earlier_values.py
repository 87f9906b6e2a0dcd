"""Holds a new job to an earlier one's config where the config files have been edited since."""

from collections.abc import Collection, Iterator
from typing import Any

from omegaconf import DictConfig, OmegaConf, open_dict

from orchestrate.launch.hydra import omegaconf_hooks
from orchestrate.launch.hydra.arguments import PARENT_VALUES
from orchestrate.runs import identity, upgrade
from orchestrate.runs.identity import UNSET
from orchestrate.runs.records import Identity, Program
from orchestrate.studies.parents import PARENT_DIR, REFERENCE
from orchestrate.util.configs import leaves

Path = tuple[str, ...]


class EarlierValues:
    def __init__(self, earlier: Identity, today: DictConfig, program: Program, typed: Collection[str]) -> None:
        """`today` is what the earlier job's overrides compose to now. The `typed` keys stay as typed."""
        self._program = program
        self._choices = dict(today.hydra.runtime.choices)
        self._typed = [key for key in typed if key not in self._choices]
        self._today = self._leaves_of(today)
        before = dict(_leaves(earlier.config))
        self._values = {path: value for path, value in before.items() if self._differs(path, value)}
        added = {".".join(path) for path in self._today.keys() - before.keys()} - upgrade.ADDED_TO_CONF.keys()
        self.notes = (
            [f"the config has gained settings since, which are kept: {', '.join(sorted(added))}"] if added else []
        )

    def apply(self, config: DictConfig) -> list[str]:
        """Give the keys that no override has touched their earlier values, and return those keys."""
        groups = [g for g, choice in config.hydra.runtime.choices.items() if choice != self._choices.get(g)]
        touched = [key.rpartition("@")[2].replace("/", ".") + "." for key in (*self._typed, *groups)]
        current = self._leaves_of(config) if self._values else {}
        kept = []
        for path, value in self._values.items():
            key = ".".join(path)
            if current.get(path) == self._today.get(path) and not f"{key}.".startswith(tuple(touched)):
                _set(config, path, value)
                if not self._is_from_its_parent(path):
                    kept.append(key)
        return kept

    def _is_from_its_parent(self, path: Path) -> bool:
        """Such a value differs from today's although no file has changed."""
        is_for_arguments = self._program.kind == "script" and path[0] in (PARENT_DIR, PARENT_VALUES)
        return is_for_arguments or any(REFERENCE.search(str(self._today.get(path[: n + 1]))) for n in range(len(path)))

    def _differs(self, path: Path, value: Any) -> bool:
        return repr(self._today.get(path, UNSET)) != repr(value)

    def _leaves_of(self, config: DictConfig) -> dict[Path, Any]:
        return dict(_leaves(identity.of_values(omegaconf_hooks.task_values(config), {}, self._program).config))


def _leaves(values: dict[str, Any]) -> Iterator[tuple[Path, Any]]:
    for path, value in leaves(values):
        yield path, upgrade.current_name(str(value)) if path[-1] == "_target_" else value


def _set(node: Any, path: Path, value: Any) -> None:
    name = next((key for key in node if str(key) == path[0]), path[0])  # JSON has made every key a string.
    with open_dict(node):
        if len(path) == 1:
            node[name] = value
            return
        if OmegaConf.is_interpolation(node, name) or not isinstance(node.get(name), DictConfig):
            node[name] = {}
    _set(node[name], path[1:], value)
