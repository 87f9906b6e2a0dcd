"""What a worker from the server is sent beside its dataset, and how it loads that."""

import functools
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from orchestrate.job.patches import torch_hooks
from orchestrate.workers import client, dataset_pickler, installed, variables, worker_process
from orchestrate.workers.payload import Payload, load_all

_NEEDS_HYDRA = {"HydraConfig", "get_original_cwd", "to_absolute_path"}


def dump(loop: Any, arguments: list[Any], renews_locks: bool) -> Payload:
    """Return what all of a loader's workers are sent. Raise Unsendable if they might differ from forked ones.

    The first pickle restores the process's state. Then come the arguments, and then pairs of a value and a function
    to call with it.
    """
    pickler = dataset_pickler.DatasetPickler(renews_locks)
    restore = _restore_process()
    pickler.add(restore, "the state of this process")
    for argument in arguments:
        pickler.add(argument)
    pickler.add(_End(loop), "the worker's loop")

    def add_call(function: Callable[[Any], object], value: Any, label: str) -> None:
        pickler.add(value, label)
        pickler.add(function, label)

    for variable, value in pickler.assignments():
        add_call(functools.partial(variables.assign, variable.owner, variable.name), value, str(variable))
    add_call(list, pickler.late_modules(), "a module")  # Loading a module checks that it comes from the same file.
    if "hydra" in sys.modules and (pickler.names & _NEEDS_HYDRA or "omegaconf.dictconfig" in pickler.modules):
        from hydra.core.hydra_config import HydraConfig

        add_call(_set_hydra_config, HydraConfig.instance().cfg, "Hydra's config")
    state = installed.describe_state(pickler.variables.values(), pickler.modules)
    add_call(installed.require_state, state, "a package's state")
    client.preload(pickler.modules, restore)
    return pickler.payload.seal()


class _End:
    """Marks the end of the arguments."""

    def __init__(self, loop: Callable[..., None]) -> None:
        self.loop = loop


def load(shared: list[int], own: list[int]) -> Callable[[], None]:
    """Runs in the worker, as the reverse of `dump`."""
    objects = load_all(shared)
    next(objects)()
    arguments = []
    while not isinstance(obj := next(objects), _End):
        arguments.append(obj)
    for value in objects:
        next(objects)(value)
    own_arguments, assignment = next(load_all(own))
    for index, argument in own_arguments.items():
        arguments[index] = argument
    return functools.partial(worker_process.work, obj.loop, arguments, assignment)


def _set_hydra_config(config: Any) -> None:
    from hydra.core.hydra_config import HydraConfig

    HydraConfig.instance().cfg = config


def _restore_process() -> Callable[[], None]:
    import torch
    import torch.distributed as dist

    loggers = [logging.root, *(x for x in logging.root.manager.loggerDict.values() if isinstance(x, logging.Logger))]
    return functools.partial(
        _restore,
        env=dict(os.environ),
        cwd=os.getcwd(),
        path=list(sys.path),
        argv=list(sys.argv),
        authkey=bytes(multiprocessing.current_process().authkey),  # The rank fetches tensors from workers with it.
        dtype=torch.get_default_dtype(),
        grad=torch.is_grad_enabled(),
        sharing=torch.multiprocessing.get_sharing_strategy(),
        group=(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None,
        levels={"" if logger is logging.root else logger.name: logger.level for logger in loggers if logger.level},
        handlers=list(filter(None, map(_describe, logging.root.handlers))),
    )


def _describe(handler: logging.Handler) -> tuple[str, int, bytes] | None:
    """Return a handler's file or standard stream, its level and its formatter."""
    streams = {id(sys.stdout): "stdout", id(sys.stderr): "stderr"}
    place = getattr(handler, "baseFilename", None) or streams.get(id(getattr(handler, "stream", None)))
    plain = type(handler.formatter) is logging.Formatter
    return (place, handler.level, pickle.dumps(handler.formatter if plain else None)) if place else None


def _restore(env: dict[str, str], cwd: str, path: list[str], argv: list[str], **state: Any) -> None:
    import torch

    for name in os.environ.keys() - env.keys():
        del os.environ[name]
    os.environ.update(env)
    os.chdir(cwd)
    tempfile.tempdir = None
    sys.path[:] = path
    sys.argv = argv
    multiprocessing.current_process().authkey = state["authkey"]
    torch.set_default_dtype(state["dtype"])
    torch.set_grad_enabled(state["grad"])
    torch.multiprocessing.set_sharing_strategy(state["sharing"])
    if state["group"]:
        torch_hooks.pretend_group_in_worker(*state["group"])
    for name, level in state["levels"].items():
        logging.getLogger(name).setLevel(level)
    logging.root.handlers.clear()
    for place, level, formatter in state["handlers"]:
        stream = None if os.path.isabs(place) else getattr(sys, place)
        handler = logging.StreamHandler(stream) if stream else logging.FileHandler(place, delay=True)
        handler.setLevel(level)
        handler.setFormatter(pickle.loads(formatter))
        logging.root.addHandler(handler)
