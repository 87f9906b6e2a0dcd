"""The snapshot step of a launch: records the program, its code and Hydra's state in the run folder."""

import dataclasses
import functools
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from hydra.types import HydraContext
from omegaconf import DictConfig, OmegaConf

from orchestrate.job.warm import shadows
from orchestrate.launch import scripts
from orchestrate.launch.hydra import config_classes, hydra_hooks
from orchestrate.launch.request import LaunchRequest
from orchestrate.launch.snapshot import EarlierSnapshot, Snapshot, Wanted, survey, todays_checksums
from orchestrate.runs import files, packages
from orchestrate.runs.folder import LaunchFolder, RunFolder, shown
from orchestrate.runs.records import Program, Provenance
from orchestrate.runs.settings import AUTO, Settings
from orchestrate.util.errors import Refused

_LAUNCHES_COMPARED = 10  # A new snapshot shares its files with so many of the latest.


@dataclasses.dataclass(frozen=True)
class Code:
    """The code that a launch records."""

    snapshot: Snapshot | EarlierSnapshot | None
    is_for_later: bool  # Jobs may start later, and `resume` runs this code too. Otherwise it is only kept.

    @property
    def notes(self) -> list[str]:
        return self.snapshot.notes if isinstance(self.snapshot, Snapshot) and self.is_for_later else []


def wanted_by(request: LaunchRequest, config: DictConfig) -> Wanted:
    # A stage is composed again when it starts, so it also needs the configs that lie outside the project.
    sources = config.hydra.runtime.config_sources if request.stage.awaited else []
    folders = [source.path.removeprefix("file://") for source in sources if source.schema == "file"]
    overrides: Any = OmegaConf.to_container(config.hydra.overrides)
    words = [*overrides["task"], *overrides["hydra"], f"--config-name={config.hydra.job.config_name}"]
    if request.experiment:
        words.append(request.experiment)
    return Wanted(words, request.origin.sent if request.origin else [], folders)


def choose_code(
    request: LaunchRequest, program: Program, settings: Settings, config: DictConfig, starts_at_once: Callable[[], bool]
) -> Code:
    """A job that starts at once goes without a snapshot that cannot be had."""
    if request.target.snapshot:
        return Code(EarlierSnapshot(LaunchFolder(Path(request.target.snapshot))), is_for_later=True)
    if settings.snapshot is False:
        return Code(None, is_for_later=False)
    is_for_later = settings.snapshot != AUTO or not starts_at_once()
    try:
        return Code(survey(program, settings.snapshot_max_mb, wanted_by(request, config), is_for_later), is_for_later)
    except (Refused, OSError) as error:
        if not is_for_later:
            return Code(None, is_for_later=False)
        if isinstance(error, FileNotFoundError):
            raise _removed_meanwhile(error) from None
        raise


def _removed_meanwhile(error: FileNotFoundError) -> Refused:
    """An editor may be replacing the file, so the code is not whole without it."""
    return Refused(f"{error.filename} was removed while the code was being copied. Launch again.")


def keep_private(run: RunFolder, code: Code, config: DictConfig) -> list[str]:
    """Close the run's folder to others if a secret may get into it, unless its permissions were asked for."""
    reasons = []
    if isinstance(code.snapshot, Snapshot):
        for contents in code.snapshot.roots.values():
            configs = sorted(path for path in contents.private if path.suffix in (".yaml", ".yml", ".txt"))
            reasons += [f"only you can read {shown(path)}" for path in configs]  # Hydra's files get their values.
    if key := scripts.written_from_environment(config):
        reasons.append(f"{key} puts values from your environment into the run's files")
    if not reasons or config.hydra.sweep.get("mode") is not None or not run.path.stat().st_mode & 0o077:
        return []
    run.path.chmod(0o700)
    return [f"{reasons[0]}, so only you can read {run}. hydra.sweep.mode=755 opens it"]


def write(run: RunFolder, program: Program, code: Code, context: HydraContext, task_function: Any) -> int:
    """Record the program, its snapshot and Hydra's state. Return the number of this launch."""
    library = os.path.dirname(os.__file__)
    pythons = [
        library,
        *(entry for entry in program.sys_path if re.search(r"(site|dist)-packages|python\d+\.zip$", entry)),
    ]
    if os.path.isabs(program.target):
        program = dataclasses.replace(program, real_target=program.real_target or os.path.realpath(program.target))
    program = dataclasses.replace(program, python_folders=pythons, is_resumption=False, first_launch=None)
    number = _record(run, program, code.snapshot, code.is_for_later)
    if program.kind != "script":
        state = _hydra_state(context, task_function if program.kind == "function" else None)
        files.write_bytes(run.launch(number).state, state)
    return number


def write_again(run: RunFolder, earlier: LaunchFolder, code: Snapshot) -> int:
    """Record an earlier launch's program with today's code, for `resume`. Return the number of this launch."""
    program = earlier.program()
    number = _record(
        run,
        dataclasses.replace(program, is_resumption=True, first_launch=earlier.first().number),
        code,
        bool(program.snapshot),
    )
    if program.kind != "script":
        shutil.copyfile(earlier.state, run.launch(number).state)
    return number


def _record(run: RunFolder, program: Program, code: Snapshot | EarlierSnapshot | None, runs_from_code: bool) -> int:
    latest = [run.launch(number) for number in reversed(run.launch_numbers()[-_LAUNCHES_COMPARED:])]
    earlier = [*latest, *(each.kept for each in latest)]
    number = run.new_launch()
    snapshot = {}
    launch = run.launch(number)
    if isinstance(code, Snapshot):
        sources = (path for contents in code.roots.values() for path in (*contents.copied, *contents.withheld))
        program = dataclasses.replace(program, namesakes=shadows.namesakes_among(set(sources)))
    if code:
        try:
            written = code.write(launch if runs_from_code else launch.kept, earlier)
        except FileNotFoundError as error:
            raise _removed_meanwhile(error) from None
        checksums = written.checksums
        if runs_from_code:
            snapshot = written.roots
        else:
            files.write(launch.kept.record, dataclasses.replace(program, snapshot=written.roots))
    else:
        checksums = todays_checksums(program, Settings.snapshot_max_mb, Wanted())
    files.write(launch.record, dataclasses.replace(program, snapshot=snapshot))
    files.write(launch.provenance, Provenance(checksums, packages.installed(program.sys_path)))
    return number


def _hydra_state(context: HydraContext, task_function: Any) -> bytes:
    """Without a task function the program is run again, and registers its own resolvers."""
    dumps = functools.partial(config_classes.dumps, same_program=task_function is None)
    context = dataclasses.replace(context, config_loader=None)  # type: ignore[arg-type]
    try:
        return dumps((hydra_hooks.capture_state(dumps, task_function is not None), context, task_function))
    except Exception as error:  # A __reduce__ may raise anything.
        raise Refused(
            f"the task or a Hydra callback cannot be sent to the ranks ({error}). Create such objects inside the task."
        ) from None
