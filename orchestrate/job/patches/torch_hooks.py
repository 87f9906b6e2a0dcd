"""Every use of torch's internals, beside the other torch_*.py. tests/job/patches/test_internals.py checks them."""

import functools
import importlib
import inspect
import os
import pickle
import pkgutil
import signal
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Any

from orchestrate.job import rank_state
from orchestrate.job.patches import python_hooks, torch_collectives
from orchestrate.util import environment, patching, procfs


@dataclass
class _Seen:
    """The patches note here what the program has done with torch."""

    joins: int = 0  # The calls of init_process_group.
    epochs: int = 0  # How often the program has read a loader to its end.
    batches: int = 0  # The batches in the latest of those epochs.
    fetching: Any = None  # The loader's iterator, while the program waits for a batch.
    lock_file: str = ""  # The file for whose removal the program waits, before it loads a C++ extension.


COMPILER = "torch._dynamo"
_seen = _Seen()
_kept_groups: list[object] = []
_WORKER_CHECK_S = 0.1
_GLOO_REST_S = 5
# Whoever holds this may kill and reap a loader worker without torch taking that for a crash.
hiding_worker_deaths = threading.Lock()


def install(context_for: Callable[[Any], Any] | None, on_join: Callable[[], None]) -> None:
    """`context_for` returns the multiprocessing context for a DataLoader. Without it, loaders have no workers."""
    attempt = patching.attempt
    meet_at_our_store = functools.partial(_meet_at_our_store, on_join)
    keep_groups_alive = functools.partial(_keep_groups_alive, on_join)
    attempt("free choice of a port, and a second init_process_group", meet_at_our_store, "store")
    if not attempt("the workaround for gloo's deadlock in its destructor", keep_groups_alive, "groups"):
        on_join()  # We may not see whether it joins the other ranks, and must not say that it never did.
    attempt("the monitoring of loader workers", functools.partial(_watch_workers, context_for), "workers")
    attempt("the counts of batches in stall reports", _count_batches, "batches")
    attempt("the check for ddp_spawn inside a rank", _refuse_ranks_within_ranks, "spawn")
    attempt("the peers of sends and receives in stall reports", torch_collectives.install, "collectives")
    note_lock_file = functools.partial(attempt, "an extension's lock file in stall reports", _note_lock_file, "locks")
    patching.after_import("torch.utils.file_baton", note_lock_file)
    attempt("its own GPU as the default device", _use_own_gpu_by_default, "device")


def _use_own_gpu_by_default() -> None:
    import torch

    def use_own_gpu() -> None:
        if index := environment.own_device_index(os.environ):
            torch.cuda.set_device(index)

    if environment.own_device_index(os.environ):
        torch.cuda._lazy_call(use_own_gpu)  # torch calls it when CUDA is first used.


def unwrap_excepthook(hook: Any) -> Any:
    """Return the hook within those that each init_process_group has put around it, which only add the rank's number."""
    while getattr(hook, "__name__", "") == "_distributed_excepthook":
        hook = inspect.getclosurevars(hook).nonlocals.get("old_hook")
    return hook


def prepare_for_exit() -> None:
    """Call this before Python's exit handlers."""
    python_hooks.keep_for_ever(_kept_groups)  # See _keep_groups_alive: finalization may drop a DDP model last of all.
    handler = signal.getsignal(signal.SIGCHLD)
    if getattr(handler, "__module__", "").startswith(
        "torch.utils.data."
    ):  # torch's would raise as our workers are killed.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)


def let_gloo_come_to_rest() -> None:
    """Call this just before Python finalizes, after which a thread that asks for the GIL aborts the process.

    A thread of gloo's needs the GIL to drop a collective that has finished, and on a busy machine it may be that late.
    """
    deadline = time.monotonic() + _GLOO_REST_S
    while _kept_groups and procfs.has_running_thread("pt_gloo_runloop") and time.monotonic() < deadline:
        time.sleep(0.001)


def only_frees_memory(kind: type) -> bool:
    """Return whether this is the class by which torch remembers the batches from workers. Its finalizer can wait."""
    return (kind.__module__, kind.__name__) == ("torch.multiprocessing.reductions", "StorageWeakRef")


def thread_pools() -> list[Any]:
    """Return a controller for each pool of OpenMP or BLAS that this process has loaded."""
    return list(_threadpoolctl().ThreadpoolController().lib_controllers)


@functools.cache
def _threadpoolctl() -> Any:
    """Its import sets a variable, so a program that imports it must get a copy of its own."""
    was_loaded = "threadpoolctl" in sys.modules
    module = importlib.import_module("threadpoolctl")
    if not was_loaded:
        del sys.modules["threadpoolctl"]
    return module


def limit_threads(pools: list[Any], has_torch: bool, env: Mapping[str, str]) -> None:
    """Give libraries that were imported without OMP_NUM_THREADS the count that they would have taken from it."""
    if not env.get("OMP_NUM_THREADS", "").isdigit():
        return
    threads = int(env["OMP_NUM_THREADS"])
    for pool in pools:
        has_own_variable = f"{pool.internal_api.upper()}_NUM_THREADS" in env
        if not has_own_variable and pool.get_num_threads() != threads:
            pool.set_num_threads(threads)
    if has_torch and "MKL_NUM_THREADS" not in env:
        sys.modules["torch"].set_num_threads(threads)


def reseed_after_fork() -> None:
    """Give a warm rank the seeds that importing would have given it."""
    if "torch" in sys.modules:
        sys.modules["torch"].default_generator.seed()
    if "numpy.random" in sys.modules:
        sys.modules["numpy.random"].seed()


def states_of_generators() -> dict[str, bytes]:
    """Return those of torch's and numpy's global generators, as far as they are loaded."""
    states = {}
    if hasattr(sys.modules.get("torch"), "default_generator"):
        states["torch"] = str(sys.modules["torch"].default_generator.get_state().tolist()).encode()
    if hasattr(sys.modules.get("numpy.random"), "get_state"):
        states["numpy"] = pickle.dumps(sys.modules["numpy.random"].get_state())
    return states


def calls_of_the_driver() -> list[tuple[Any, str]]:
    """Return the functions through which torch first reaches a GPU. After any of them, a fork cannot use CUDA."""
    core = sys.modules["torch._C"]
    return [(core, name) for name in ("_cuda_getDeviceCount", "_cuda_init") if hasattr(core, name)]


def _meet_at_our_store(on_join: Callable[[], None]) -> None:
    """A program that joins twice would find the first group's keys in the store, and hang."""
    import torch.distributed as dist

    rendezvous: Any = importlib.import_module("torch.distributed.rendezvous")
    original = rendezvous._create_c10d_store
    address, our_port, ranks = (os.environ.get(name, "") for name in ("MASTER_ADDR", "MASTER_PORT", "WORLD_SIZE"))

    def create(host: str, port: int, rank: int, world_size: int, timeout: timedelta, *args: Any, **kwargs: Any) -> Any:
        _seen.joins += 1
        if str(world_size) == ranks:
            on_join()
        if (str(port), str(world_size)) != (our_port, ranks):
            return original(host, port, rank, world_size, timeout, *args, **kwargs)
        if world_size == 1:
            return dist.HashStore()
        return dist.PrefixStore(f"join{_seen.joins}", dist.TCPStore(address, port, timeout=timeout))

    rendezvous._create_c10d_store = create


def _keep_groups_alive(on_join: Callable[[], None]) -> None:
    """A gloo group's destructor joins its threads, one of which may need the GIL. DDP would run it with the GIL held.

    That hangs one job in five that calls destroy_process_group() and then drops its DDP model, once torch._dynamo was
    imported first. So the last reference to a group is always ours, and Python drops that without the GIL.
    """
    import torch.distributed as dist
    from torch.distributed import distributed_c10d as c10d

    make = c10d._new_process_group_helper
    destroy = c10d.destroy_process_group
    ranks = os.environ.get("WORLD_SIZE", "1")

    def create(size: int, *args: Any, **kwargs: Any) -> Any:
        _release_unused_groups()
        if str(size) == ranks:  # The ranks may have met through a file, and not at a store.
            on_join()
        made = make(size, *args, **kwargs)
        if isinstance(made[0], dist.ProcessGroup):
            _kept_groups.append(made[0])
        return made

    @functools.wraps(destroy)
    def destroy_process_group(*args: Any, **kwargs: Any) -> None:
        rank_state.finish_background_saves()  # A save in the background needs its group.
        destroy(*args, **kwargs)
        _release_unused_groups()

    c10d._new_process_group_helper = create  # type: ignore[assignment]
    c10d.destroy_process_group = destroy_process_group
    dist.destroy_process_group = destroy_process_group


def _release_unused_groups() -> None:
    for index in reversed(range(len(_kept_groups))):
        if sys.getrefcount(_kept_groups[index]) == 2:  # The list has one reference, and this call the other.
            del _kept_groups[index]


def _watch_workers(context_for: Callable[[Any], Any] | None) -> None:
    """The names that only a worker replaces are looked up here too, where a failure can still be borne."""
    pkgutil.resolve_name("torch._utils:ExceptionWrapper")
    pkgutil.resolve_name("torch.utils.data.dataloader:_DatasetKind.create_fetcher")
    pkgutil.resolve_name("torch.utils.data._utils.signal_handling:_set_worker_signal_handlers")
    _replace_workers_while_waiting()  # A loader that has not got our context is left as it is.
    _start_workers_safely(context_for)


def _start_workers_safely(context_for: Callable[[Any], Any] | None) -> None:
    """A global start method would change the program's own pools, so each loader is given a context instead."""
    import multiprocessing

    import torch.multiprocessing
    from torch.utils.data import DataLoader

    iterate = DataLoader.__iter__
    set_start_method = multiprocessing.set_start_method
    rank_pid = os.getpid()
    program_chose = multiprocessing.get_start_method(allow_none=True) is not None

    @functools.wraps(set_start_method)
    def note_choice(method: str | None, force: bool = False) -> None:
        nonlocal program_chose
        set_start_method(method, force)
        program_chose = method is not None

    @functools.wraps(iterate)
    def __iter__(self: Any) -> Any:
        if context_for is None:
            self.num_workers = 0
            self.timeout = 0
            return iterate(self)
        if not self.num_workers or self.multiprocessing_context or program_chose or os.getpid() != rank_pid:
            return iterate(self)
        self.multiprocessing_context = context_for(self)
        try:
            return iterate(self)
        finally:
            self.multiprocessing_context = None

    multiprocessing.set_start_method = note_choice
    torch.multiprocessing.set_start_method = note_choice
    DataLoader.__iter__ = __iter__  # type: ignore[method-assign]


def _refuse_ranks_within_ranks() -> None:
    """Lightning's spawned processes would each take their parent's RANK, train wrongly, and then hang."""
    import torch.multiprocessing

    original: Any = torch.multiprocessing.start_processes
    ranks = int(os.environ.get("WORLD_SIZE", "1"))

    @functools.wraps(original)
    def start_processes(fn: Any, args: Any = (), nprocs: int = 1, *rest: Any, **kwargs: Any) -> Any:
        if ranks > 1 and nprocs > 1 and "lightning" in getattr(fn, "__module__", ""):
            raise RuntimeError(
                f"Lightning's ddp_spawn would start {nprocs} processes in each of the {ranks} ranks that run already. "
                "Use strategy='ddp', which takes those ranks as they are."
            )
        return original(fn, args, nprocs, *rest, **kwargs)

    torch.multiprocessing.start_processes = start_processes


def _replace_workers_while_waiting() -> None:
    """torch waits for a batch five seconds at a time, and raises when any worker is killed."""
    from torch.utils.data._utils import MP_STATUS_CHECK_INTERVAL, signal_handling
    from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

    wait: Any = _MultiProcessingDataLoaderIter._try_get_data
    raise_if_one_died = signal_handling._error_if_any_worker_fails

    def _try_get_data(self: Any, timeout: float = MP_STATUS_CHECK_INTERVAL) -> Any:
        if not hasattr(getattr(self, "_workers", [None])[0], "replace_if_in_trouble"):
            return wait(self, timeout)
        deadline = time.monotonic() + timeout
        while True:
            for number, worker in enumerate(self._workers):
                worker.replace_if_in_trouble(number)
            has_data, data = wait(self, min(timeout, _WORKER_CHECK_S))
            if has_data or time.monotonic() >= deadline:
                return has_data, data

    def raise_unless_hidden() -> None:
        """A signal handler calls this, maybe in the very thread that kills. torch's wait finds any other death."""
        if hiding_worker_deaths.acquire(blocking=False):
            try:
                raise_if_one_died()
            finally:
                hiding_worker_deaths.release()

    _MultiProcessingDataLoaderIter._try_get_data = _try_get_data  # type: ignore[method-assign]
    signal_handling._error_if_any_worker_fails = raise_unless_hidden


def text_of_worker_error(data: Any) -> str | None:
    """Return the traceback, if `data` is an exception that a worker sends in place of a batch."""
    from torch._utils import ExceptionWrapper

    return data.exc_msg if isinstance(data, ExceptionWrapper) else None


def _count_batches() -> None:
    """Stall reports say which worker a rank waits for, and which rank ran out of batches first."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    fetch = _BaseDataLoaderIter.__next__

    def __next__(self: Any) -> Any:
        _seen.fetching = self
        try:
            return fetch(self)
        except StopIteration:
            _seen.epochs += 1
            _seen.batches = getattr(self, "_num_yielded", 0)
            raise
        finally:
            _seen.fetching = None

    _BaseDataLoaderIter.__next__ = __next__  # type: ignore[method-assign]


def _note_lock_file() -> None:
    """A build that is killed leaves its lock file, and torch then waits for that in silence."""
    baton = sys.modules["torch.utils.file_baton"].FileBaton

    def wait(original: Callable[[Any], None], self: Any) -> None:
        _seen.lock_file = os.path.abspath(self.lock_file_path)
        try:
            original(self)
        finally:
            _seen.lock_file = ""

    patching.wrap_all([(baton, "wait", wait)])


def facts() -> dict[str, Any]:
    """Return the fields of a Sample that the patches know."""
    return {"joined": _seen.joins > 0, "epochs": _seen.epochs, "batches": _seen.batches, "lock_file": _seen.lock_file}


def awaited_worker(iterator: Any = None) -> tuple[int, int, str] | None:
    """Return the worker that owes the next batch to an iterator, or to the one that waits now.

    That is its number, its pid, and why it has replaced another, if it has.
    """
    if iterator is None:
        iterator = _seen.fetching
    try:
        number = iterator._task_info[iterator._rcvd_idx][0]
        worker = iterator._workers[number]
        return number, worker.pid, getattr(worker, "first_trouble", "")
    except (AttributeError, LookupError):
        return None


def outlast_stop_signals_in_worker() -> None:
    """Slurm signals the workers too, and torch's handler would end them in the middle of a step."""
    from torch.utils.data._utils import signal_handling

    original = signal_handling._set_worker_signal_handlers
    stops = (signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2)

    def set_handlers() -> None:
        original()
        for signum in stops:  # Programs that the worker starts would inherit SIG_IGN.
            signal.signal(signum, lambda *_: None)
        signal.pthread_sigmask(signal.SIG_SETMASK, ())

    signal.pthread_sigmask(signal.SIG_BLOCK, stops)
    signal_handling._set_worker_signal_handlers = set_handlers


def before_each_epoch_in_worker(action: Callable[[], None]) -> None:
    """`worker_init_fn` runs only once, and a wrapper around the dataset would show in `get_worker_info()`."""
    from torch.utils.data.dataloader import _DatasetKind

    original: Any = _DatasetKind.create_fetcher

    def create_fetcher(*arguments: Any) -> Any:
        action()
        return original(*arguments)

    _DatasetKind.create_fetcher = staticmethod(create_fetcher)  # type: ignore[method-assign]


def pretend_group_in_worker(rank: int, world_size: int) -> None:
    """As under fork, a dataset can ask torch.distributed for its rank. Collectives raise."""
    import torch.distributed as dist

    dist.GroupMember.WORLD = dist.ProcessGroup(dist.HashStore(), rank, world_size)


def untyped(storage: Any) -> Any:
    """Return the bytes behind a storage. The public method warns that typed storages are deprecated."""
    return getattr(storage, "_untyped_storage", storage)


def typed(untyped_storage: Any, dtype: Any) -> Any:
    """Return what a pickled tensor expects, without that warning."""
    return sys.modules["torch"].TypedStorage(wrap_storage=untyped_storage, dtype=dtype, _internal=True)


def uncompiled(module: Any) -> Any:
    """Return the module that torch.compile has wrapped, or the same one."""
    return getattr(module, "_orig_mod", module)


def default_store() -> Any:
    from torch.distributed.distributed_c10d import _get_default_store

    return _get_default_store()
