"""Makes submitit's `TorchDistributedEnvironment.export()` agree with the rank's environment.

As it stands it raises because the variables are set, or replaces the rank's GPU by its local rank.
"""

import os
from typing import Any

from orchestrate.task import environment


def install() -> None:
    from submitit.helpers import TorchDistributedEnvironment

    def export(self: Any, set_cuda_visible_devices: bool = True, overwrite: bool = False) -> Any:
        self.master_addr, self.local_rank = os.environ["MASTER_ADDR"], int(os.environ["LOCAL_RANK"])
        if set_cuda_visible_devices and os.environ[environment.OWN_GPUS]:
            os.environ[environment.VISIBLE] = os.environ[environment.OWN_GPUS]
        return self

    TorchDistributedEnvironment.export = export  # type: ignore[method-assign]
