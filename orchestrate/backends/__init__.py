"""Backends decide when and where a job starts. Nothing outside this package asks which one a job has."""

import importlib
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from orchestrate.backends.protocol import Backend


class Kind(NamedTuple):
    implementation: str  # MODULE:CLASS, imported on first use.
    flags: tuple[str, ...]
    help: str


KINDS = {
    "local": Kind("orchestrate.backends.local.backend:LocalBackend", ("-l", "--local"), "run on this machine"),
    "slurm": Kind("orchestrate.backends.slurm.backend:SlurmBackend", ("-g", "--grid"), "submit to Slurm"),
}


def create(name: str) -> "Backend":
    module, _, kind = KINDS[name].implementation.partition(":")
    backend: Backend = getattr(importlib.import_module(module), kind)()
    return backend
