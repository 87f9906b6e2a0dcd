"""Every use of submitit's internals. tests/job/patches/test_internals.py fails when one of them moves."""

import functools
import os
import sys
from typing import Any

from orchestrate.util import environment, gpus, patching


def batch_script(executor: Any) -> str:
    """Return the text that it would submit. No public method does that without submitting."""
    return str(executor._make_submission_file_text(executor._submitit_command_str, ""))


def process_job(folder: str) -> None:
    """Run what was submitted. submitit would import numpy for it, which is slow and starts a thread for each core."""
    is_hidden = sys.modules.setdefault("numpy", None) is None  # type: ignore[arg-type]
    from submitit.core import submission

    if is_hidden:
        del sys.modules["numpy"]
    submission.process_job(folder)


def local_variables(job_id: str, ranks: int, rank: int, nodes: int = 1) -> dict[str, str]:
    """Return what submitit's own local executor would set, so that `submitit.JobEnvironment()` works."""
    node, local_rank = divmod(rank, ranks // nodes)
    values = {"JOB_ID": job_id, "NTASKS": ranks, "JOB_NUM_NODES": nodes}
    values |= {"NODEID": node, "GLOBALID": rank, "LOCALID": local_rank}
    return {"SUBMITIT_EXECUTOR": "local"} | {f"SUBMITIT_LOCAL_{name}": str(value) for name, value in values.items()}


def install() -> None:
    patching.attempt("submitit's view of the rank's variables", _export_our_variables, "submitit")


def _export_our_variables() -> None:
    """Make `TorchDistributedEnvironment.export()` agree with the rank's environment.

    As it stands it raises because the variables are set, or replaces the rank's GPU by its local rank.
    """
    from submitit.helpers import TorchDistributedEnvironment

    def export(self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
        self.master_addr = os.environ["MASTER_ADDR"]
        self.local_rank = int(os.environ["LOCAL_RANK"])
        if set_cuda_visible_devices and os.environ[environment.OWN_GPUS]:
            gpus.show_only(os.environ, os.environ[environment.OWN_GPUS].split(","))
        return self

    TorchDistributedEnvironment.export = functools.wraps(TorchDistributedEnvironment.export)(export)  # type: ignore[method-assign]
