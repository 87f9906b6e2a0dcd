"""What a worker is sent beside its dataset, and how it starts."""

import functools
import logging
import multiprocessing
import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from typing import Any

from orchestrate import system
from orchestrate.task import environment, torch_hooks
from orchestrate.task.workers import carry, client, variables
from orchestrate.task.workers.parcel import Parcel, unpack

_NEEDS_HYDRA = {"HydraConfig", "get_original_cwd", "to_absolute_path"}


def pack(target: Any, args: list[Any]) -> Parcel:
    """The first pickle restores the process's state; then come the arguments, then the assignments."""
    packer = carry.Packer()
    packer.add(restore := _restore_process(), "the state of this process")
    for arg in args:
        packer.add(arg)
    packer.add(_End(target), "the worker's loop")
    for variable, value in packer.assignments():
        packer.add(value, str(variable))
        packer.add(functools.partial(variables.assign, variable.owner, variable.name), str(variable))
    if "hydra" in sys.modules and (packer.names & _NEEDS_HYDRA or "omegaconf.dictconfig" in packer.modules):
        from hydra.core.hydra_config import HydraConfig

        packer.add(HydraConfig.instance().cfg, "Hydra's config")
        packer.add(_set_hydra_config, "Hydra's config")
    client.preload(packer.modules, restore)
    return packer.parcel.seal()


class _End:
    """Marks the end of the arguments."""

    def __init__(self, target: Callable[..., None]) -> None:
        self.target = target


def load(shared: list[int], own: list[int]) -> Callable[[], None]:
    """Runs in the worker: the reverse of `pack`."""
    objects = unpack(shared)
    next(objects)()
    args = []
    while not isinstance(obj := next(objects), _End):
        args.append(obj)
    for value in objects:
        next(objects)(value)
    for index, arg in next(unpack(own)).items():
        args[index] = arg
    return functools.partial(work, obj.target, tuple(args))


def work(target: Any, args: tuple[Any, ...]) -> None:
    """The body of every worker, from the server or forked."""
    torch_hooks.outlast_stop_signals_in_worker()
    # Tensors travel through a socket, whose path has at most 107 bytes. The guard removes this folder.
    sockets = system.short_path(os.environ[environment.SOCKETS])
    multiprocessing.current_process()._config["tempdir"] = sockets  # type: ignore[attr-defined]
    target(*args)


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
        dtype=torch.get_default_dtype(),
        grad=torch.is_grad_enabled(),
        sharing=torch.multiprocessing.get_sharing_strategy(),
        group=(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else None,
        levels={"" if logger is logging.root else logger.name: logger.level for logger in loggers if logger.level},
        handlers=[described for handler in logging.root.handlers if (described := _describe(handler))],
    )


def _describe(handler: logging.Handler) -> tuple[str, int, bytes] | None:
    """A handler's file or standard stream, its level and its formatter."""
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
    sys.path[:], sys.argv = path, argv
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
