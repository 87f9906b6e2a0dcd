"""Decides whether a launch, or a resume, goes into an allocation that exists already."""

import os
import sys

from orchestrate import backends
from orchestrate.backends.held import granted
from orchestrate.backends.held.backend import HeldBackend
from orchestrate.backends.protocol import Backend
from orchestrate.backends.slurm import scheduler
from orchestrate.runs.records import Job
from orchestrate.util.errors import Refused
from orchestrate.util.words import plain


def backend_for(inside: str | None, holds: bool) -> Backend | None:
    """Return None for jobs that are to run on this very machine."""
    if holds:
        from orchestrate.backends.held.holding import HoldBackend

        return HoldBackend()
    if inside is not None:
        scheduler.require()
        return HeldBackend(inside)
    id = granted.of_shell(os.environ)
    if id is None:
        return None
    backend = HeldBackend(id, is_local=True)
    if problem := backend.why_gone():
        print(
            plain(f"warning: the jobs run on this machine, and not in this shell's allocation: {problem}"),
            file=sys.stderr,
        )
        return None
    return backend


def backend_to_resume(job: Job, name: str | None, inside: str | None) -> Backend:
    if job.is_hold:
        if inside is not None or name == "local":
            raise Refused("this run is a hold, which only Slurm can grant again. Leave out -l and --in.")
        return backends.choose("slurm", holds=True)
    if name or inside is not None:
        return backends.choose(name or "slurm", inside)
    if job.allocation == granted.of_shell(os.environ):
        return backends.choose("local")
    same = HeldBackend(str(job.allocation))
    if job.cluster == scheduler.cluster_name() and not same.why_gone(job):
        return same
    print(f"Slurm job {job.allocation} has ended or is about to, so its jobs are submitted as with -g", file=sys.stderr)
    return backends.create("slurm")
