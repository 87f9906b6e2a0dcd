"""Under `gpu_visibility=own`, tells the true size of the node to libraries that count the GPUs which a rank sees."""

import functools
import os
import sys
from collections.abc import Callable
from typing import Any

from orchestrate.util import environment, patching

_FSDP = "torch.distributed.fsdp._init_utils"


def install(gpus_per_node: int) -> None:
    def patch(module: str, feature: str, apply: Callable[[], None]) -> None:
        patching.after_import(module, functools.partial(patching.attempt, feature, apply, "hidden_gpus"))

    def new_subgroups(original: Any, group_size: int | None = None, *args: Any, **kwargs: Any) -> Any:
        return original(gpus_per_node if group_size is None else group_size, *args, **kwargs)

    def hybrid_groups(original: Any, global_process_group: Any, num_devices_per_node: int) -> Any:
        return original(global_process_group, gpus_per_node)

    def patch_subgroups() -> None:
        owners = [sys.modules["torch.distributed"], sys.modules["torch.distributed.distributed_c10d"]]
        patching.wrap_all((owner, "new_subgroups", new_subgroups) for owner in owners)

    def patch_fsdp() -> None:
        patching.wrap_all([(sys.modules[_FSDP], "_init_intra_and_inter_node_groups", hybrid_groups)])

    patch("torch.distributed", "subgroups of a whole node", patch_subgroups)
    patch(_FSDP, "FSDP's hybrid sharding over a whole node", patch_fsdp)
    patch("accelerate.state", "one local main process in Accelerate", _patch_accelerate)


def _patch_accelerate() -> None:
    """`local_process_index` has to stay 0, as Accelerate also takes it for the index of the rank's GPU."""
    state = sys.modules["accelerate.state"].PartialState
    original = state.is_local_main_process.fget
    is_first = os.environ[environment.LOCAL_RANK] == "0"

    def is_local_main_process(self: Any) -> bool:
        return bool(original(self)) and (is_first or self.distributed_type == "MEGATRON_LM")

    state.is_local_main_process = property(is_local_main_process)
    print(
        "warning: under gpu_visibility=own, Accelerate's local_process_index is 0 in every rank. If the program "
        "relies on it, set hydra.launcher.gpu_visibility=all",
        file=sys.stderr,
    )
