"""Finds tensors in a framework's checkpoint by their values, whatever it has renamed them to or loads them into."""

import contextlib
import functools
import json
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from orchestrate.training import fingerprints
from orchestrate.training.fingerprints import Fingerprint
from orchestrate.training.objects.nodes import Node


class CheckpointTensors:
    """The files are mapped, so only what is looked at is read."""

    def __init__(self, checkpoint: Path) -> None:
        self._checkpoint = checkpoint

    def holds(self, sample: str) -> bool:
        return sample in self._by_sample

    def find(self, node: Node) -> torch.Tensor | None:
        alike = self._by_sample.get(node.token, [])
        return next((each for each in alike if fingerprints.of_tensor(each) == node.checksum), None)

    def fingerprint(self) -> Fingerprint:
        """Of a large tensor only a sample counts. Its checksum is compared once it is loaded."""
        return {path: token for path, _, token in self._leaves}

    @functools.cached_property
    def _leaves(self) -> list[tuple[str, Any, str]]:
        """Each value in the files, between its path and its token."""
        found: list[tuple[str, Any]] = []
        for file in files_of(self._checkpoint):
            name = "checkpoint" if file == self._checkpoint else str(file.relative_to(self._checkpoint))
            content = self._read(file)
            if content is not None:
                found += _within(name, content)
        return [(path, value, _token(value)) for path, value in found]

    @functools.cached_property
    def _by_sample(self) -> dict[str, list[torch.Tensor]]:
        found = defaultdict(list)
        for _, value, token in self._leaves:
            if _is_tensor(value):
                found[token].append(value)
        return found

    def _read(self, file: Path) -> Any:
        """What cannot be read holds nothing. Its tensors are then saved again, or are named as missing."""
        with contextlib.suppress(Exception):
            if file.name == "trainer_state.json":
                return json.loads(file.read_bytes())
            if file.suffix == ".safetensors":
                return sys.modules["safetensors.torch"].load_file(file)
            # The files are the job's own. Lightning's may hold its config, and the restricted unpickler would take
            # a fifth of the check's time for an optimizer. The other pickles in a folder count only if they are plain.
            is_plain = file != self._checkpoint and file.name != "optimizer.pt"
            if file == self._checkpoint or file.suffix in (".pt", ".pth", ".bin"):
                return torch.load(file, map_location="cpu", mmap=True, weights_only=is_plain)
        return None


def files_of(checkpoint: Path) -> list[Path]:
    if checkpoint.is_dir():
        return sorted(path for path in checkpoint.rglob("*") if path.is_file())
    return [checkpoint]


def _is_tensor(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and fingerprints.is_readable(value)


def _token(value: Any) -> str:
    return fingerprints.of_sample(value) if _is_tensor(value) else fingerprints.token(value)


def _within(path: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A config object is a leaf, as reading its values would resolve them."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _within(f"{path}.{key if isinstance(key, str | int) else type(key).__name__}", item)
    elif isinstance(value, list | tuple) and not fingerprints.of_plain_values(value):
        for index, item in enumerate(value):
            yield from _within(f"{path}.{index}", item)
    else:
        yield path, value
