"""The fix for each failure that we know by its words.

A wrong hint is worse than none. So a pattern is a library's own phrase, never a word that a program might use too, and
a hint claims no more than that phrase shows. tests/fixtures/public-errors.yaml has real texts with their causes.

To add a hint, add one entry to `_HINTS`. Its text may use the pattern's named groups.
No other source file needs a change.
"""

import re

from orchestrate.runs.records import Outcome

NEVER_JOINED = (
    "no rank has joined a process group, so the ranks are separate copies of the program that share one folder. "
    "Use -n 1, or call torch.distributed.init_process_group"
)
IDLE_GPU = "it held a GPU and never used it. Move the model there, or set hydra.launcher.gpus_per_node=0"
KILLED = r"killed by (signal: Killed|SIGKILL)|exited with status 137"  # A shell turns its child's SIGKILL into 137.
OUT_OF_MEMORY = (
    "The kernel killed it because memory ran out. On Slurm, raise hydra.launcher.mem_gb (or mem_per_cpu or "
    "mem_per_gpu, if you ask by those). Or use a smaller batch or fewer loader workers. See `status --usage`."
)
_LAST_LINES = 12
OUTPUT_GAP = "the disk was full or failed for a while, so the logs and metrics may have gaps"
_BROKEN_GPU = (
    r"uncorrectable (ECC error (encountered|detected)|NVLink error detected)|GPU has fallen off the bus|: GPU is lost"
    r"|NVRM: Xid \(\S+\): (48|64|74|79|95),"  # A program's own bug causes most other numbers.
)
_NO_FABRIC = r"802\)? ?: system not yet initialized|CUDA error: system not yet initialized"
_OF_THE_MACHINE = {
    _BROKEN_GPU: "The GPU or its driver has failed, not the program. Tell the machine's administrator, and `resume`.",
    _NO_FABRIC: "NVIDIA's Fabric Manager is not running on this node. Tell the machine's administrator, and `resume`.",
    r"driver on your system is too old|driver version is insufficient|forward compatibility was attempted": (
        "This torch needs a newer driver than the machine has. Install a torch that is built for the CUDA version "
        "which `nvidia-smi` shows, or have the driver updated."
    ),
    r"no kernel image is available": (
        "torch, or an extension, was not built for this GPU's architecture. Install a build that was "
        "(torch.cuda.get_arch_list() shows torch's), or ask for another kind of GPU."
    ),
}
_HINTS = {  # The first that matches counts.
    **_OF_THE_MACHINE,
    r"(CUDA|HIP)( error:)? out of memory|Cuda failure (\d+ )?'out of memory'": (
        "The GPU's memory ran out. Launch --from the job's folder, and "
        "lower the batch size (accumulate gradients to keep its effect), use "
        "mixed precision, or run `doctor` to see who else uses the GPU."
    ),
    r"CUDA driver initialization failed|CUDA unknown error|was given GPU \S+ but CUDA cannot use it": (
        "CUDA could not start. The cause may lie in the install, the container or the node's driver. Run `doctor`."
    ),
    r"CUDA-capable device(s are|\(s\) is/are) busy or unavailable": (
        "If the GPU admits one process, another holds it: often a loader thread or torch.load that "
        "opened cuda:0. Set hydra.launcher.gpu_visibility=own, and run `doctor` to see its mode and who uses it."
    ),
    r"out of resource: shared memory": (
        "A Triton kernel needs more on-chip memory than this GPU has. Lower its block sizes or num_stages."
    ),
    r"worker \(pid \d+\) is killed by signal: Bus error|bus error encountered in worker"
    r"|unable to (write to|resize) file </torch_|(</torch_|/dev/shm).*No space left|No space left.*/dev/shm"
    r"|Error while creating shared memory segment": (
        "Most likely /dev/shm is full. Give it more room (docker run --shm-size=8g, or --ipc=host), or use fewer "
        "loader workers."
    ),
    r"Too many open files|received 0 items of ancdata": (
        "The limit on open files was reached. Raise it (ulimit -n 65536), use fewer loader workers, or "
        "clone the tensors that you keep from batches."
    ),
    r"(?m)^(?!.*inotify).*No space left on device|Disk quota exceeded|PytorchStreamWriter failed writing": (
        "The disk is full, which may be that of /tmp or /dev/shm: see `df`. Free some space, then `resume`; or launch "
        "with hydra.sweep.dir on another disk."
    ),
    r"You set `devices=(?P<devices>\d+)` (and `num_nodes=1` )?in Lightning": (
        "The Trainer has devices={devices}, and needs as many ranks: launch or `resume` with -n {devices}. "
        "Or set its devices to auto."
    ),
    r"You set `devices=(?P<devices>\d+)` and `num_nodes=(?P<nodes>\d+)` in Lightning": (
        "The Trainer has devices={devices} and num_nodes={nodes}: launch or `resume` with "
        "-n {devices} --nodes {nodes}. Or set those two to the job's own numbers."
    ),
    r"You set `num_nodes=(?P<nodes>\d+)` in Lightning": (
        "The Trainer has num_nodes={nodes}: launch or `resume` with --nodes {nodes}, or set that to the job's nodes."
    ),
    r"You requested gpu: \[(\d+, )*(?P<last>\d+)\]\s+But your machine only has": (
        "The Trainer's devices include GPU {last}, and a job sees only its own GPUs, from 0. Launch or `resume` with "
        "-n and a rank for each of them, or set its devices to auto."
    ),
    r"Mesh should not be bigger than default world size \d+, but found (?P<ranks>\d+) ranks": (
        "The device mesh needs {ranks} ranks: launch or `resume` with -n {ranks}, or spread those over --nodes."
    ),
    r"Weights only load failed|Cannot use ``weights_only=True`` with": (
        "Since torch 2.6, torch.load refuses a file that holds more than tensors, such as a config among a model's "
        "hyperparameters. If you trust the file, pass weights_only=False to the call that loads it (Lightning's fit, "
        "test and load_from_checkpoint take that too). Without an edit, launch or `resume` with "
        "+hydra.job.env_set.TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD=1, which holds where the call does not name weights_only."
    ),
    r"(?im)^(?!.*(tensor|but not set))"
    r".*((match|equal|divisible|bigger|larger|must|should|expect|assert\b|require|!=).{0,80}world[ _]?size"
    r"|world[ _]?size.{0,80}(match|equal|divisible|must|should|expect|!=))": (
        "The program cannot work with this number of ranks. Change -n (ranks on each node) or --nodes, or the "
        "program's own count of devices."
    ),
    r"device-side assert": (
        "A kernel met a bad value, most often a class label or an embedding index out of range. The line shown may be "
        "a later one: `resume` with +hydra.job.env_set.CUDA_LAUNCH_BLOCKING=1, or on the CPU."
    ),
    r"illegal memory access": (
        "A kernel read or wrote out of bounds. Find it with +hydra.job.env_set.CUDA_LAUNCH_BLOCKING=1."
    ),
    r"Duplicate GPU detected|Multiple Ranks are using the same GPU": (
        "Two ranks use one GPU. Use cuda:LOCAL_RANK, or set hydra.launcher.gpu_visibility=own."
    ),
    r"(CUDA error|cuda runtime error)( \(\d+\) ?)?: invalid device ordinal": (
        "The program names a GPU that this rank does not have. Use cuda:LOCAL_RANK, or raise "
        "hydra.launcher.gpus_per_node."
    ),
    r"ncclSystemError|ncclInternalError|no socket interface found": (
        "NCCL has failed, often at the network or at shared memory. Run `doctor`, which tries the usual settings. "
        "+hydra.job.env_set.NCCL_DEBUG=WARN shows its own error."
    ),
    r"connectFullMesh failed|gloo.*connect \[127\.0\.[01]\.1\]": (
        "gloo could not reach a peer. It takes the address of the host's name, which is 127.0.1.1 on Debian and "
        "Ubuntu. On several nodes, set GLOO_SOCKET_IFNAME to an interface that joins them: `doctor` finds one."
    ),
    r"op\.preamble\.length <= op\.nbytes": (
        "The ranks have called different collectives, or with different sizes. This rank has only noticed that: the "
        "mistake may be another's. Look for a call that only some ranks make, at or before this line."
    ),
    r"ifa != nullptr.*Unable to find address for": (
        "GLOO_SOCKET_IFNAME must name an interface that every node has. gloo takes no address, prefix or ^name."
    ),
    r"ncclUnhandledCudaError|unhandled cuda error": (
        "CUDA failed inside NCCL, often for lack of GPU memory or with a driver that is too old. "
        "+hydra.job.env_set.NCCL_DEBUG=WARN shows its own error."
    ),
    r"ncclInvalid(Usage|Argument)": "NCCL was called wrongly. +hydra.job.env_set.NCCL_DEBUG=WARN says how.",
    r"BdbQuit": "A debugger found no input. Use breakpoint(), which waits for `attach`, or --debug on one rank.",
    r"killed by (signal: Killed|SIGKILL)": (
        "Orchestrate did not send that SIGKILL. The usual cause is that memory ran out (see `dmesg`): use a "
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
    for pattern, fix in _HINTS.items():
        found = re.search(pattern, text)
        if found:
            return fix.format_map(found.groupdict())
    return None


def of_the_machine(text: str) -> str | None:
    """Return the fix for a fault of the GPU, the driver or torch's build, which no setting of NCCL's would cure."""
    return next((fix for pattern, fix in _OF_THE_MACHINE.items() if re.search(pattern, text)), None)


def last_words(stderr: str) -> str:
    """Return the end of a rank's stderr. NCCL's watchdog buries its message under C++ frames and later lines."""
    lines = [line[:1000] for line in stderr.split("\n") if line.strip() and not re.search(r"frame #\d+: ", line)]
    buried = [line for line in lines[-200:-_LAST_LINES] if "Watchdog caught collective" in line]
    return "\n".join([*buried[-1:], *lines[-_LAST_LINES:]])


def is_gpu_fault(text: str) -> bool:
    """Return whether the text proves a fault of the node, which no program or install would cause on another."""
    return bool(re.search(f"{_BROKEN_GPU}|{_NO_FABRIC}", text))


def slow_exit(rank: int, outcome: Outcome | None) -> str:
    """Explain why the report of a failure keeps the user waiting. The cause comes first, if it is this rank's."""
    what = "has ended, and the job has failed elsewhere"
    if outcome and outcome.error:
        what = f"raised {outcome.error.splitlines()[0][:500]}"
    elif outcome and outcome.exit_code:
        what = f"exited with status {outcome.exit_code}"
    return f"rank {rank} {what}\nThe full report follows once Python has ended its threads and exit handlers."


def idle_gpus(gpus: list[str]) -> str:
    return f"it held GPU {', '.join(gpus)}, which sat idle. Use every GPU, or lower hydra.launcher.gpus_per_node"


def stray_context(rank: int, gpus: list[str]) -> str:
    return (
        f"rank {rank} holds a CUDA context on GPU {','.join(gpus)}, which is another rank's. A thread that "
        "uses the default device does that, as does torch.load without map_location. "
        "Set hydra.launcher.gpu_visibility=own."
    )
