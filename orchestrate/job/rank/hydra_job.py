"""Runs a composed job through Hydra in the rank. Only rank 0 writes `.hydra/` and fires the job callbacks."""

import contextlib
import dataclasses
import fcntl
import functools
import gc
import importlib
import io
import logging
import os
import pickle
from collections.abc import Callable
from pathlib import Path
from typing import Any

import hydra.utils
from hydra.core.utils import JobReturn, JobStatus, run_job, setup_globals
from omegaconf import DictConfig, OmegaConf, open_dict

from orchestrate.launch.hydra import callbacks, config_classes, hydra_hooks, omegaconf_hooks
from orchestrate.launch.hydra.arguments import RESOLVERS, Nothing
from orchestrate.runs import addresses, files
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import caveats, environment
from orchestrate.util.configs import literal


def warm_up() -> None:
    """Runs in the queue, and does once what each rank would otherwise do first: import, and parse interpolations."""
    usual = {"a": {"b": 1}, "c": "${a.b}/${oc.select:a.b}", "log": "${hydra.runtime.output_dir}/${hydra.job.name}.log"}
    config = OmegaConf.create(usual | {"hydra": {"runtime": {"output_dir": ""}, "job": {"name": ""}}})
    with omegaconf_hooks.faster():
        OmegaConf.to_yaml(config, resolve=True)
    importlib.import_module("logging.config")
    importlib.import_module("orchestrate.launch.hydra.schema").of("local")
    hydra_hooks.import_core_plugins()


def load_config(run: RunFolder, job: Job) -> tuple[DictConfig, list[str]]:
    """Return the job's config, and the `_target_`s to import before the worker server is forked."""
    config, targets = unpickle(run.job_config(job.number))
    setup_globals()
    if job.settings.services:
        addresses.add_resolver()
    with open_dict(config.hydra):
        config.hydra.job.id = os.environ[environment.JOB_ID]
        config.hydra.runtime.output_dir = os.environ[environment.JOB_DIR]
        for name in config.hydra.job.env_copy:  # The pickle is no place for secrets, and lacks these.
            config.hydra.job.env_set[name] = literal(os.environ.get(name, ""))
        for name, value in job.env_changes.items():
            config.hydra.job.env_set.pop(name, None)
            if value is not None:
                config.hydra.job.env_set[name] = literal(value)
        for key in ("nodes", "tasks_per_node", "gpus_per_node"):
            config.hydra.launcher[key] = getattr(job.size, key)
    return config, targets


class _Unpickler(pickle.Unpickler):
    """Hydra's state names every plugin that was installed at the launch. A job needs none that has gone since."""

    def find_class(self, module: str, name: str) -> Any:
        try:
            return super().find_class(module, name)
        except ModuleNotFoundError:
            if not module.startswith("hydra_plugins."):
                raise
            return type(name, (), {"__init__": lambda *_: None})


def unpickle(path: Path) -> Any:
    try:
        return _Unpickler(io.BytesIO(path.read_bytes())).load()
    except (pickle.UnpicklingError, EOFError) as error:
        raise files.Damaged(f"{path} is damaged ({error}). Restore it, or launch the job again.") from None


def fill(arguments: list[str], config: DictConfig, job_dir: str) -> list[str]:
    """Return a script's arguments with each `${key}` replaced by its value."""
    added = {"_arguments": [text if "${" in text else "" for text in arguments]}
    with hydra_hooks.current_config(config), hydra_hooks.more_resolvers(RESOLVERS), open_dict(config):
        own = {} if "job_dir" in config.keys() else {"job_dir": literal(job_dir)}  # noqa: SIM118
        config.update(added | own)
        pairs = zip(arguments, config._arguments, strict=True)
        filled = [str(new) if "${" in old else old for old, new in pairs if not isinstance(new, Nothing)]
        for key in added | own:
            del config[key]
    return filled


def env_set(config: DictConfig, names: list[str]) -> dict[str, str]:
    """Return the values that `hydra.job.env_set` gives to these names."""
    with hydra_hooks.current_config(config):
        return {name: str(config.hydra.job.env_set[name]) for name in names}


def run(
    run: RunFolder,
    job: Job,
    task_function: Callable[[Any], Any] | None,
    ready: Callable[[], None],
    note: Callable[..., None],
) -> int:
    """Return the status with which Hydra would exit.

    `task_function` is None where the program could not be run again, and the task comes pickled.
    """
    same_program = task_function is not None
    config_classes.programs_entries()
    state, context, pickled_task = unpickle(run.launch(job.launch).state)
    hydra_hooks.restore_state(state)
    config, targets = load_config(run, job)
    for target in targets:
        with contextlib.suppress(ImportError):  # The task will say so, if it needs this one.
            hydra.utils.get_object(target)
    ready()
    folder = run.attempt(job.number, int(os.environ[environment.ATTEMPT]))
    first = os.environ.get("RANK", "0") == "0"
    function = task_function or pickled_task
    run_callbacks = callbacks.of_single_run(context)
    run_callbacks.on_run_start(config=config, config_name=config.hydra.job.config_name)

    setting_up = contextlib.ExitStack()
    setting_up.enter_context(omegaconf_hooks.faster())
    if gc.isenabled():
        gc.disable()  # run_job copies the config four times.
        setting_up.callback(gc.enable)
    if first:
        own_callbacks = callbacks.for_first_rank(context, run.launch(job.launch), same_program)
        context = dataclasses.replace(context, callbacks=own_callbacks)
    else:
        context = dataclasses.replace(context, callbacks=type(context.callbacks)())
        config.hydra.output_subdir = None
    if job.size.ranks > 1:
        _append_to_log(config)
    if job.size.nodes > 1:
        setting_up.callback(lock_each_write)

    def recorded(cfg: DictConfig) -> Any:
        setting_up.close()
        try:
            return function(cfg)
        except BaseException as error:
            note(error=error)
            raise

    recorded.__wrapped__ = function  # type: ignore[attr-defined]
    returned = run_job(recorded, config, "hydra.runtime.output_dir", None, hydra_context=context)
    run_callbacks.on_run_end(config=config, config_name=config.hydra.job.config_name, job_return=returned)
    if first:
        _save(folder, returned, same_program)
    if returned.status is JobStatus.COMPLETED:
        note(result=returned.return_value)
        return 0
    if os.environ.get("HYDRA_FULL_ERROR") == "1":
        return int(returned.return_value)  # Reading the value raises the task's exception, as Hydra does then.
    return 1


def _save(folder: AttemptFolder, returned: JobReturn, same_program: bool) -> None:
    """Rank 0's return value or exception, for the sweeper. The launcher has the configs."""
    try:
        data = config_classes.dumps(dataclasses.replace(returned, cfg=None, hydra_cfg=None), same_program)
    except Exception as error:  # A __reduce__ may raise anything.
        if returned.status is not JobStatus.COMPLETED:
            return
        problem = f"its result cannot be pickled, and is lost ({error}). Return plain data"
        caveats.add(problem)
        failed = JobReturn(status=JobStatus.FAILED)
        failed.return_value = TypeError(f"job {folder.job}: {problem}")
        data = pickle.dumps(failed)
    files.write_bytes(folder.result, data)


def _append_to_log(config: DictConfig) -> None:
    """With mode `w`, each rank would empty the file, and then write over the others' lines."""
    if not OmegaConf.select(config, "hydra.job_logging.handlers"):
        return
    for handler in config.hydra.job_logging.handlers.values():
        if handler and "filename" in handler and handler.get("mode") in ("w", "wt", "w+"):
            handler.mode = "a"


def lock_each_write() -> None:
    """On NFS, hosts that append to one file overwrite each other, unless each holds a lock as it writes."""
    loggers = [logging.root, *logging.root.manager.loggerDict.values()]
    handlers = {handler for logger in loggers for handler in getattr(logger, "handlers", ())}
    for handler in handlers:
        if isinstance(handler, logging.FileHandler):
            handler.emit = functools.partial(_emit, handler, handler.emit)  # type: ignore[method-assign]


def _emit(handler: logging.FileHandler, emit: Callable[[Any], None], record: logging.LogRecord) -> None:
    stream = handler.stream
    _lock(stream, fcntl.LOCK_EX)
    try:
        emit(record)
    finally:
        _lock(stream, fcntl.LOCK_UN)


def _lock(stream: Any, operation: int) -> None:
    # The file system may have no locks, and the handler may have yet to open its file, or have closed it.
    with contextlib.suppress(OSError, TypeError, ValueError):
        fcntl.lockf(stream, operation)
