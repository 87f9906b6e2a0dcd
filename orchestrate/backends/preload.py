"""Runs first in a process that ranks will be forked from: imports once what each of them would import."""

import functools
import gc
import importlib
import os
import sys

from orchestrate.job.patches import torch_hooks
from orchestrate.job.rank import import_scan
from orchestrate.job.rank.warm import note_preload
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import file_descriptors, patching, procfs

# Nothing else: other packages may read their rank when they are imported.
_ALWAYS = ("encodings.idna", "orchestrate.job.rank.hydra_job", "orchestrate.integrations.interface")
_WITH_TORCH = (
    "numpy",
    "numpy.random",
    "torch",
    "torch._dynamo",  # The first optimizer imports it.
    "orchestrate.workers.context",
)
# With one of these, importing torch ties its threads to the importer's cores, which are not each rank's.
_BIND_THREADS = {"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}
_MANY_JOBS = 8


def suits_slurm(run: RunFolder, job: Job) -> bool:
    """Return whether a process in the job's allocation should import torch for its ranks."""
    settings = job.settings
    if settings.wrapper or settings.python or not settings.warm_start or _BIND_THREADS & os.environ.keys():
        return False
    return import_scan.gains_from_warm_torch(run.launch(job.launch).program())


def preload(with_torch: bool) -> None:
    """If this fails, every rank starts cold."""
    gc.disable()
    patching.attempt("warm starts", functools.partial(_import, with_torch))
    gc.freeze()  # A collection in a rank would touch, and so copy, all these pages.
    gc.enable()


def prepare_for(jobs: int) -> None:
    """Each job is a dozen forks of this process. Making those cheaper costs about what it saves for a few jobs."""
    if jobs >= _MANY_JOBS and "torch" in sys.modules:
        procfs.use_huge_pages()


def _import(with_torch: bool) -> None:
    imported_under = dict(os.environ)
    open_before = file_descriptors.of_the_program()
    for module in (*(_WITH_TORCH if with_torch else ()), *_ALWAYS):
        importlib.import_module(module)
    if with_torch:
        torch_hooks.prepare_for_forking()
    sys.modules["orchestrate.job.rank.hydra_job"].warm_up()
    note_preload(imported_under, file_descriptors.of_the_program() - open_before)
