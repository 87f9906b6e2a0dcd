"""Backends decide when and where a job starts. Nothing outside this package asks which one a job has."""

import importlib
import os
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from orchestrate.backends.protocol import Backend
    from orchestrate.runs.records import Job


class Kind(NamedTuple):
    implementation: str  # MODULE:CLASS, imported on first use.
    flags: tuple[str, ...]
    help: str


KINDS = {
    "local": Kind("orchestrate.backends.local.backend:LocalBackend", ("-l", "--local"), "run on this machine"),
    "slurm": Kind("orchestrate.backends.slurm.backend:SlurmBackend", ("-g", "--grid"), "submit to Slurm"),
}
_HELD = "orchestrate.backends.held.backend:HeldBackend"  # It has no flag of its own, as `--in` chooses it.


def choose(name: str, inside: str | None = None, holds: bool = False) -> "Backend":
    """Return the backend for new jobs. `name` is a key of `KINDS`, and `inside` the word after `--in`."""
    if holds or inside is not None or (name == "local" and "SLURM_JOB_ID" in os.environ):
        from orchestrate.backends.held import choice

        return choice.backend_for(inside, holds) or create(name)
    return create(name)


def choose_again(job: "Job", name: str | None, inside: str | None) -> "Backend":
    """Return the backend on which a job resumes. By default that is where it ran, as long as that exists."""
    if job.is_hold or job.allocation:
        from orchestrate.backends.held import choice

        return choice.backend_to_resume(job, name, inside)
    return choose(name or job.backend, inside)


def create(name: str) -> "Backend":
    """Return the backend that a job's record names."""
    module, _, kind = (_HELD if name == "held" else KINDS[name].implementation).partition(":")
    backend: Backend = getattr(importlib.import_module(module), kind)()
    return backend
