"""All that the core calls of the integrations. It stays light, as every rank and supervisor imports it."""

import functools
import importlib
import os
from collections.abc import Callable

from orchestrate.integrations.resume import seeding
from orchestrate.integrations.trackers.sending import Sending
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import patching

__all__ = ["Sending", "attach", "run_sender"]


AfterImport = Callable[[str, Callable[[], object]], None]


def attach(run: RunFolder, job: Job, after_import: AfterImport) -> None:
    """Patch each framework and tracker once the program has imported it.

    The rank calls this before the program starts, with its environment already set.
    """

    def patch(library: str, ours: str, feature: str, *arguments: object) -> None:
        def install() -> None:
            importlib.import_module(f"{__package__}.{ours}").install(*arguments)

        after_import(library, functools.partial(patching.attempt, feature, install))

    if job.settings.frameworks:
        seeding.attach(run, job, after_import)
        saving = "save at an interruption, and its metrics"
        for package in ("lightning.pytorch", "pytorch_lightning"):
            patch(package, "lightning.fit", f"Lightning's {saving}", run, job, package)
        patch("transformers.trainer", "hugging_face.train", f"the Trainer's {saving}", run, job)
        patch("torch.utils.tensorboard.writer", "tensorboard", "TensorBoard's metrics")
    tracker = job.settings.tracker
    if job.settings.frameworks or tracker == "wandb":
        feature = "a save at an interruption that ends W&B's service"
        patch("wandb", "trackers.wandb_service", feature, tracker == "wandb")
    if tracker:
        from orchestrate.integrations.trackers import job_runs

        runs = job_runs.JobRuns(run, job)
        is_first_rank = os.environ.get("RANK", "0") == "0"
        os.environ.update(job_runs.variables_for_rank(tracker, runs, is_first_rank, os.environ))
        patch(tracker, f"trackers.{tracker}_program", f"one {tracker} run across its attempts", runs, is_first_rank)


def run_sender(*arguments: str) -> int:
    from orchestrate.integrations.trackers import sender

    return sender.main(*arguments)
