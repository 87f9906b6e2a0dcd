"""Hydra's `on_multirun_end`, whose sweep may outlast its command. Whoever removes the record of it has fired it."""

import os
import sys
import traceback
from typing import Any, NoReturn

from omegaconf import DictConfig

from orchestrate.job.rank import hydra_job
from orchestrate.job.rank import program as rank_program
from orchestrate.launch import program
from orchestrate.launch.hydra import callbacks, config_classes, hydra_hooks
from orchestrate.runs import files, ledger
from orchestrate.runs.folder import LaunchFolder
from orchestrate.runs.records import SweepEnd
from orchestrate.util.system import ProcessId


def expect(launch: LaunchFolder, config: DictConfig, numbers: list[int], is_attached: bool) -> None:
    """Record that the event is due after these jobs. That of an earlier launch of the same jobs no longer is."""
    for number, earlier in launch.run.due_sweep_ends().items():
        if set(earlier.jobs) <= set(numbers):
            launch.run.launch(number).sweep_end.unlink(missing_ok=True)
    files.write_bytes(launch.sweep_config, config_classes.dumps(config, launch.program().kind != "function"))
    files.write(launch.sweep_end, SweepEnd(numbers, ProcessId.own() if is_attached else None))


def claim(launch: LaunchFolder) -> bool:
    """Runs in an attached command whose jobs have completed. Return False if a driver has fired the event."""
    with ledger.lock_run(launch.run):
        is_due = files.is_listed(launch.sweep_end)
        if is_due:
            launch.sweep_end.unlink()
    return is_due


def fire(launch: LaunchFolder) -> None:
    """Run the program from its snapshot up to its `@hydra.main` function, as a rank does, and fire the event there."""
    with ledger.lock_run(launch.run):  # No other driver fires the event meanwhile.
        due = launch.run.due_sweep_ends().get(launch.number)
        if due is None:
            return
        try:
            _run_program(launch, code=_latest_code(launch, due.jobs))
        except Exception as error:
            traceback.print_exc()
            files.append(launch.run.driver_log, f"warning: Hydra's on_multirun_end did not finish: {error}")
        finally:
            launch.sweep_end.unlink(missing_ok=True)


def _latest_code(launch: LaunchFolder, numbers: list[int]) -> LaunchFolder:
    """`resume --current-code` may have mended the callback too."""
    submissions = launch.run.submissions()
    used = {launch.run.job(number, submissions).launch for number in numbers}
    resumed = [number for number in used if launch.run.launch(number).first() == launch]
    return launch.run.launch(max(resumed, default=launch.number))


def _run_program(launch: LaunchFolder, code: LaunchFolder) -> None:
    found = code.program()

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
    if with_code := code.with_code():
        program.show_snapshot(with_code)
    if found.kind == "function":
        sys.path[:] = found.sys_path
        end_sweep()
    hydra_hooks.intercept_main(take_over)
    rank_program.prepare(found)
    rank_program.execute(found)
    raise RuntimeError(f"{found.target} ended without calling {found.task}")
