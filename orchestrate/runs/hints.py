"""The fix for each failure that we know by its words."""

import re

NEVER_JOINED = (
    "no rank has joined a process group, so the ranks are separate copies of the program that share one folder. "
    "Use -n 1, or call torch.distributed.init_process_group"
)
IDLE_GPU = "it held a GPU and never used it. Move the model there, or set hydra.launcher.gpus_per_node=0"
_LAST_LINES = 12
OUTPUT_GAP = "the disk was full or failed for a while, so the logs and metrics may have gaps"
_GPU_FAULT = (
    r"uncorrectable (ECC|NVLink) error|\bXid\b|fallen off the bus|GPU is lost|CUDA driver initialization failed"
    r"|CUDA unknown error|hardware stack error|was given GPU .* cannot use it"
)
_HINTS = {
    _GPU_FAULT: "The GPU or its driver has failed, not the program. Tell the machine's administrator, and `resume`.",
    r"CUDA out of memory|CUDA error: out of memory|OutOfMemoryError": (
        "The GPU's memory ran out. Launch --from the job's folder, and "
        "lower the batch size (accumulate gradients to keep its effect), use "
        "mixed precision, or run `doctor` to see who else uses the GPU."
    ),
    r"devices? (are|is|\(s\) is/are) busy or unavailable|device\(s\) is/are busy or unavailable": (
        "The GPU admits one process, and another holds it: often a loader thread or torch.load that "
        "opened cuda:0. Set hydra.launcher.gpu_visibility=own, and run `doctor` to see who uses it."
    ),
    r"shared memory|\(shm\)|</torch_\d+|/dev/shm|Bus error": (
        "/dev/shm is full. Give it more room (docker run --shm-size=8g, or --ipc=host), or use fewer loader workers."
    ),
    r"Too many open files|received 0 items of ancdata": (
        "The limit on open files was reached. Raise it (ulimit -n 65536), use fewer loader workers, or "
        "clone the tensors that you keep from batches."
    ),
    r"No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing": (
        "The disk is full. Free some space, then `resume`; or launch with hydra.sweep.dir on another disk."
    ),
    r"(?i)(match|equal|divisible|bigger|larger|must|should|expect|assert|require|!=).{0,80}world[ _]?size"
    r"|world[ _]?size.{0,80}(match|equal|divisible|must|should|expect|!=)": (
        "The program cannot work with this number of ranks. Change -n (ranks on each node) or --nodes, or the "
        "program's own count of devices."
    ),
    r"device-side assert": (
        "A kernel met a bad value, most often a class label or an embedding index out of range. The line shown may be "
        "a later one: run again with +hydra.job.env_set.CUDA_LAUNCH_BLOCKING=1, or on the CPU."
    ),
    r"illegal memory access": (
        "A kernel read or wrote out of bounds. Find it with +hydra.job.env_set.CUDA_LAUNCH_BLOCKING=1."
    ),
    r"Duplicate GPU detected": "Two ranks use one GPU. Use cuda:LOCAL_RANK, or set hydra.launcher.gpu_visibility=own.",
    r"ncclSystemError|ncclInternalError|NET/(IB|Socket)|no socket interface found": (
        "NCCL could not use the network or shared memory. Run `doctor`, which tries the usual settings."
    ),
    r"ncclUnhandledCudaError|unhandled cuda error": (
        "CUDA failed inside NCCL, often for lack of GPU memory or with a driver that is too old. "
        "+hydra.job.env_set.NCCL_DEBUG=WARN shows its own error."
    ),
    r"ncclInvalid(Usage|Argument)": "NCCL was called wrongly. +hydra.job.env_set.NCCL_DEBUG=WARN says how.",
    r"BdbQuit": "A debugger needs the terminal. Run the same command with --debug.",
    r"killed by (signal: Killed|SIGKILL)": (
        "Nothing of ours sent that SIGKILL. The usual cause is that memory ran out (see `dmesg`): use a "
        "smaller batch or fewer loader workers, or raise hydra.launcher.mem_gb."
    ),
}
_HIDDEN_GPU = (
    "The program names a GPU that this rank cannot see: with gpu_visibility=own its GPU is cuda:0. "
    "Use that, or set hydra.launcher.gpu_visibility=all."
)


def fix_for(text: str, gpu_visibility: str) -> str | None:
    if gpu_visibility == "own" and re.search(r"invalid device ordinal|your machine only has", text):
        return _HIDDEN_GPU
    return next((fix for pattern, fix in _HINTS.items() if re.search(pattern, text)), None)


def last_words(stderr: str) -> str:
    """Return the end of a rank's stderr. NCCL's watchdog buries its message under C++ frames and later lines."""
    lines = [line[:1000] for line in stderr.split("\n") if line.strip() and not re.search(r"frame #\d+: ", line)]
    buried = [line for line in lines[-200:-_LAST_LINES] if "Watchdog caught collective" in line]
    return "\n".join([*buried[-1:], *lines[-_LAST_LINES:]])


def is_gpu_fault(text: str) -> bool:
    return bool(re.search(_GPU_FAULT, text))


def stray_context(rank: int, gpus: list[str]) -> str:
    return (
        f"rank {rank} holds a CUDA context on GPU {','.join(gpus)}, which is another rank's. A thread that "
        "uses the default device does that, as does torch.load without map_location. "
        "Set hydra.launcher.gpu_visibility=own."
    )
