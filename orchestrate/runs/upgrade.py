"""The only code that knows the run folders of earlier releases. It reads them as they are, and rewrites nothing.

A field that a record has gained needs nothing here: its default stands for what was not recorded.
tests/runs/test_upgrade.py runs each release, and opens what it wrote.
"""

from __future__ import annotations

import contextlib
import importlib
import importlib.util
import json
import os
import pickle
import shutil
import sys
from collections.abc import Callable, Iterable, Sequence
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING, Any

from orchestrate.runs import files
from orchestrate.util.errors import Refused

if TYPE_CHECKING:  # `RunFolder` asks this module about what it does not find.
    from orchestrate.runs.folder import LaunchFolder, RunFolder
    from orchestrate.runs.records import Job, ParentVersion, Stage

# Modules that pickles and configs name, and where their contents are today.
MOVED = {
    "orchestrate.settings": "orchestrate.launch.hydra.schema",
    "orchestrate.hydra_hooks": "orchestrate.launch.hydra.hydra_hooks",
    "orchestrate.hydra.schema": "orchestrate.launch.hydra.schema",
    "orchestrate.hydra.hydra_hooks": "orchestrate.launch.hydra.hydra_hooks",
    "orchestrate.cli.apps": "orchestrate.launch.apps",
    "orchestrate.study.apps": "orchestrate.launch.apps",
    "orchestrate.training.trainer": "orchestrate.reference.trainer",
    "orchestrate.training.data": "orchestrate.reference.data",
    "orchestrate.training.models": "orchestrate.reference.models",
}
_FORMER_PACKAGES = ("orchestrate.hydra", "orchestrate.study")
# Keys that conf/ has gained, with the values that earlier jobs ran with.
ADDED_TO_CONF = {"task.parallel": "ddp", "task.init_from": None}
# Every release has recorded the checksums of these files. Any other is compared only where both sides have it.
ALWAYS_CHECKSUMMED = (".py", ".yaml", ".yml", ".gin", ".sh", ".pyx", ".c", ".cpp", ".cu", ".h", ".cuh")


# Names in pickles and configs


def current_name(target: str) -> str:
    """Return a `_target_` as conf/ writes it today."""
    module, dot, name = target.rpartition(".")
    return MOVED.get(module, module) + dot + name


def add_later_settings(config: Any) -> None:
    """Give a config of the built-in task the settings that conf/ has gained since it was written."""
    from omegaconf import OmegaConf

    for key, value in ADDED_TO_CONF.items():
        group, _, name = key.rpartition(".")
        if name not in OmegaConf.select(config, group):
            OmegaConf.update(config, key, value, force_add=True)


def spec_of_moved(name: str) -> ModuleSpec | None:
    if name in _FORMER_PACKAGES:
        return ModuleSpec(name, loader=None, is_package=True)
    if name in MOVED:
        return importlib.util.spec_from_loader(name, _Alias())  # type: ignore[arg-type]
    return None


class _Alias:
    """A loader that gives a module's new home under its old name."""

    def create_module(self, spec: ModuleSpec) -> None:
        """Leave that to Python."""

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = importlib.import_module(MOVED[module.__name__])


# Jobs


def job_record(meta: Path, number: int) -> Path | None:
    """Before there were submissions, each job had one record, which was replaced."""
    path = meta / "jobs" / f"{number}.json"
    return path if files.is_listed(path) else None


def config_from_pickle(run: RunFolder, job: Job) -> Any:
    """Return the composed config of a job that has no identity on record, or one without the groups' options."""
    path = run.job_config(job.number)
    try:
        return pickle.loads(path.read_bytes())[0]
    except (OSError, pickle.UnpicklingError, EOFError, AttributeError, ImportError) as error:
        raise files.Damaged(f"cannot read {path} ({error}). Use another hydra.sweep.dir.") from None


def config_from_yaml(job_dir: Path) -> Any:
    """Return the values that Hydra has saved for a job without an identity, or None. This unpickles nothing."""
    from omegaconf import OmegaConf

    saved = job_dir / ".hydra/config.yaml"
    return OmegaConf.to_container(OmegaConf.load(saved)) if saved.exists() else None


def parent_has_run_since(parents_run: RunFolder, parent: ParentVersion, run: RunFolder, child: Job) -> bool:
    """A child without a record of its parent's version goes by the times at which the two started."""
    parents = parents_run.attempt(parent.number, parent.first_attempt).read()
    own = run.attempt(child.number, child.first_attempt).read()
    return bool(parents and own and parents.started > own.started)


# Stages


def has_cancelled_stage(meta: Path) -> bool:
    return files.is_listed(meta / "stage.cancel")


def forbid_more_jobs(meta: Path) -> None:
    """A stage or a search that an earlier release has started may still be live. Only those name their launcher."""
    if "launcher" in json.loads(files.read_bytes(meta / "run.json")):
        for name in ("stage.cancel", "search.cancel"):
            (meta / name).touch()


def forget_cancelled_stage(meta: Path) -> None:
    if has_cancelled_stage(meta):
        (meta / "stage.cancel").unlink(missing_ok=True)


def awaited_run_created(stage: Stage, stages_run: RunFolder, awaited: RunFolder) -> float:
    """Without a record of it, a stage cannot have meant a run that is younger than itself."""
    return stage.created.get(str(awaited.path), min(awaited.read().created, stages_run.read().created))


def stage_request(fields: dict[str, Any]) -> dict[str, Any]:
    """Return the JSON of a stage's request in today's shape. It used to be one flat object."""
    if "target" in fields:
        return fields
    if fields["script"]:
        kind = fields["runner"] or "script"
    else:
        kind = "app" if fields["app"] else "built-in"
    target = {
        "kind": kind,
        "name": fields["app"] or fields["script"] or "",
        "arguments": fields["script_arguments"],
        "hydra_flags": fields["hydra_flags"],
        "same_code": fields["same_code"],
    }
    branch = {"jobs": fields["from_jobs"], "continues": fields["continues"]}
    stage = {name: fields[name] for name in ("after", "each", "top", "by")} | {"folder": fields["stage"]}
    return fields | {"target": target, "branch": branch, "stage": stage}


def driver_logs(run: RunFolder) -> list[Path]:
    """A stage and `notify` each had a log of their own."""
    return [run.meta / name for name in files.listing(run.meta, r"(stage|notify)\.log")]


# Snapshots


def copied_files(launch: LaunchFolder) -> list[str]:
    """Return the files of a snapshot that has no list of them."""
    paths = [Path(top, name) for top, _, names in os.walk(launch.code) for name in names]
    copies = [path for path in paths if not (path.is_symlink() or path.suffix == ".pyc")]
    return [str(path.relative_to(launch.code)) for path in copies]


def copy_data_links(source: LaunchFolder, launch: LaunchFolder) -> None:
    if _links_record(source).exists():
        shutil.copyfile(_links_record(source), _links_record(launch))


def make_data_links(run: RunFolder, jobs: Iterable[Job]) -> None:
    """A snapshot used to link to the project's data, and a checkpoint may hold a path that leads through such a link.

    Call this once the jobs are on record, so that no one takes the run for finished and removes the links.
    """
    for launch in map(run.launch, {job.launch for job in jobs if job.use_snapshot}):
        if _links_record(launch).exists():
            with run.locked("links.lock"):
                files.write_bytes(_links_marker(launch), b"")  # Another host may have just removed it.
                for path, target in _link_targets(launch).items():
                    path.parent.mkdir(parents=True, exist_ok=True)  # Some tools do not copy empty folders.
                    with contextlib.suppress(FileExistsError):
                        path.symlink_to(target)


def remove_data_links(run: RunFolder, is_finished: Callable[[RunFolder], bool]) -> None:
    """The links exist only while the run is live: a tool that follows them would copy the data with the run."""
    if not _launches_with_links(run):
        return
    with contextlib.suppress(OSError, Refused), run.locked("links.lock"):  # The run may be another user's.
        launches = _launches_with_links(run)
        if launches and is_finished(run):
            for launch in launches:
                for path in filter(Path.is_symlink, _link_targets(launch)):
                    path.unlink()
                _links_marker(launch).unlink(missing_ok=True)


def _links_record(launch: LaunchFolder) -> Path:
    return launch.path / "links.json"


def _links_marker(launch: LaunchFolder) -> Path:
    return launch.path / "linked"


def _launches_with_links(run: RunFolder) -> Sequence[LaunchFolder]:
    return [launch for launch in map(run.launch, run.launch_numbers()) if _links_marker(launch).exists()]


def _link_targets(launch: LaunchFolder) -> dict[Path, str]:
    record = _links_record(launch)
    try:
        links = json.loads(record.read_bytes())
    except ValueError:
        raise files.Damaged(f"{record} is damaged. Restore it, or resume with --current-code.") from None
    code = launch.code.resolve()
    inside = [path for path in links if (code / path).parent.resolve().is_relative_to(code)]
    return {code / path: links[path] for path in inside}


# Checkpoints. A rank calls these, once the program has imported torch and its framework.


def loader_state(state: dict[str, Any], own_seed: int) -> dict[str, Any]:
    """Return the state of an `orchestrate.loader`, with a value for each entry that it has gained."""
    added: dict[str, Any] = {
        "own_seed": own_seed,
        "ranks": None,
        "looks": 0,
        "runs_to_the_end": None,
        "is_taken_as_ended": False,
        "lengths": [],
        "long_passes": {},
        "seeds": {},
    }
    return added | state


def unrecorded_trainer_checkpoint(job_dir: Path) -> str | None:
    """Release cef3a73 noted only that the Trainer had saved at an interruption, and not for which `train()` call."""
    note = job_dir / "saving-at-stop.txt"
    if files.is_listed(note) and files.is_listed(job_dir / "stopped-at-step.txt"):
        return os.fsdecode(files.read_bytes(note))
    return None


def framework_state(path: Path, rank: int) -> Any:
    """Release 6a3dd21 wrote one file for all ranks, with the state of the framework's loop and no fingerprint."""
    return pickle.loads(files.read_bytes(path))[rank]


def restore_trainer_state(trainer: Any, saved: dict[str, Any]) -> None:
    """Release 6a3dd21 saved the best step and the callbacks' own states, in place of the Trainer's whole state."""
    trainer.state.best_global_step = saved["best_step"]
    states = list(saved["callbacks"])
    for callback in trainer.callback_handler.callbacks:
        found = next((each for each in states if each[0] == type(callback).__name__), None)
        if found:
            states.remove(found)
            vars(callback).update(found[1].get("attributes", {}))


def restore_lightning_data(fit_loop: Any, state: dict[str, Any], is_in_epoch: bool) -> None:
    """Release 6a3dd21 saved the random generators at three moments, in place of a record of the epoch."""
    combined = fit_loop._combined_loader
    fetcher = fit_loop._data_fetcher
    taken = fit_loop.epoch_loop.batch_progress.current.ready
    if state["loaders"]:
        combined._load_state_dicts(state["loaders"])
        iter(fetcher)
        if is_in_epoch:
            fetcher.fetched += taken
    elif is_in_epoch:
        _set_generators(combined.flattened, state["at_pass"])
        iter(fetcher)
        _set_generators(combined.flattened, state["at_first_batch"])
        for _ in range(taken):
            next(fetcher, None)
    _set_generators(combined.flattened, state["now"])


def _set_generators(loaders: list[Any], state: dict[str, Any]) -> None:
    import torch

    from orchestrate.util import randomness

    randomness.set_state(state["global"])
    owners = []
    for loader in loaders:
        owners += [loader, getattr(loader, "sampler", None)]
        owners.append(getattr(getattr(loader, "batch_sampler", None), "sampler", None))
    found = [getattr(owner, "generator", None) for owner in owners]
    generators = [each for each in found if isinstance(each, torch.Generator)]
    for generator, own in zip(generators, state["own"], strict=False):
        generator.set_state(own)
