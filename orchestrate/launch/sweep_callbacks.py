"""Hydra's `on_multirun_end`, for a sweep whose jobs end after its command. The command defers it; a driver fires it."""

import json
import os
import sys
import traceback
from collections.abc import Sequence
from typing import Any, NoReturn

from omegaconf import DictConfig

from orchestrate.job.rank import hydra_job
from orchestrate.job.rank import program as rank_program
from orchestrate.launch import program
from orchestrate.launch.hydra import callbacks, config_classes, hydra_hooks
from orchestrate.runs import files, ledger
from orchestrate.runs.folder import LaunchFolder


def defer(launch: LaunchFolder, config: DictConfig, numbers: Sequence[int]) -> None:
    """Leave the event to a driver, for when these jobs have completed."""
    files.write_bytes(launch.sweep_config, config_classes.dumps(config, launch.program().kind != "function"))
    files.write_bytes(launch.sweep_end, json.dumps(numbers).encode())


def fire(launch: LaunchFolder) -> None:
    """Run the program from its snapshot up to its `@hydra.main` function, as a rank does, and fire the event there."""
    with ledger.lock_run(launch.run):  # No other driver fires the event meanwhile.
        if not files.is_listed(launch.sweep_end):
            return
        try:
            _run_program(launch)
        except Exception as error:
            traceback.print_exc()
            files.append(launch.run.driver_log, f"warning: Hydra's on_multirun_end has not run through: {error}")
        finally:
            launch.sweep_end.unlink(missing_ok=True)


def _run_program(launch: LaunchFolder) -> None:
    found = launch.program()

    def end_sweep() -> NoReturn:
        config_classes.programs_entries()
        state, context, _ = hydra_job.unpickle(launch.state)
        hydra_hooks.restore_state(state)
        config = hydra_job.unpickle(launch.sweep_config)
        callbacks.load_shared_state(context, launch)
        callbacks.fire_sweep_end(context, config)
        raise SystemExit(0)

    def take_over(_: object, arguments: dict[str, Any]) -> None:
        if rank_program.task_name(arguments["task_function"]) == found.task:
            end_sweep()

    os.chdir(found.cwd)
    if with_code := launch.with_code():
        program.show_snapshot(with_code)
    if found.kind == "function":
        sys.path[:] = found.sys_path
        end_sweep()
    hydra_hooks.intercept_main(take_over)
    rank_program.prepare(found)
    rank_program.execute(found)
    raise RuntimeError(f"{found.target} ended without calling {found.task}")
