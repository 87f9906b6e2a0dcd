"""Patches each framework and tracker once the program has imported it. It stays light, as every rank imports it."""

import functools
import importlib
import os
from collections.abc import Callable

from orchestrate.integrations import seeding
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import patching

AfterImport = Callable[[str, Callable[[], object]], None]


def attach(run: RunFolder, job: Job, after_import: AfterImport) -> None:
    """The rank calls this before the program starts, with its environment already set."""

    def patch(module: str, feature: str, ours: str, *arguments: object) -> None:
        def install() -> None:
            importlib.import_module(f"orchestrate.{ours}").install(*arguments)

        after_import(module, functools.partial(patching.attempt, feature, install))

    if job.settings.frameworks:
        seeding.attach(run, job, after_import)
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patch(package, "Lightning's save at a stop, and its metrics", "integrations.lightning", run, job, package)
        patch(
            "transformers.trainer",
            "the Trainer's save at a stop, and its metrics",
            "integrations.hugging_face",
            run,
            job,
        )
        patch("torch.utils.tensorboard.writer", "TensorBoard's metrics", "integrations.tensorboard")
    tracker = job.settings.tracker
    if job.settings.frameworks or tracker == "wandb":
        patch(
            "wandb",
            "a save at a stop that ends W&B's service",
            "integrations.trackers.wandb_service",
            tracker == "wandb",
        )
    if tracker:
        from orchestrate.integrations.trackers import job_runs, variables

        runs, is_first_rank = job_runs.JobRuns(run, job), os.environ.get("RANK", "0") == "0"
        os.environ.update(variables.for_rank(tracker, runs, is_first_rank, os.environ))
        patch(
            tracker,
            f"one {tracker} run across its attempts",
            f"integrations.trackers.{tracker}_program",
            runs,
            is_first_rank,
        )
