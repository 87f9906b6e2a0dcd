"""What the command knows beyond Hydra's config. A plain Hydra program has the defaults."""

from dataclasses import dataclass, field

from orchestrate.backends.local.template import Template
from orchestrate.runs.records import Program


@dataclass(frozen=True)
class Invocation:
    name: str | None = None
    program: Program | None = None
    built_in: bool = False  # the config is conf/
    origins: dict[str, str] = field(default_factory=dict)  # FILE:LINE of each key from an experiment file
    is_named: bool = False  # The user gave -c or --name.
    template: Template | None = None  # started early, to import torch while Hydra composes


def key_of(override: str) -> str:
    return override.partition("=")[0].strip().lstrip("+~")
