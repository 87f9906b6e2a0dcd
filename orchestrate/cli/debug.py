"""`--debug`: one rank in this very process, on the real terminal, in a folder of its own."""

import bdb
import dataclasses
import os
import pdb
import sys
import tempfile
import types
from pathlib import Path
from typing import Any

from hydra.core.utils import run_job
from omegaconf import DictConfig, open_dict

from orchestrate import gpus, hydra_hooks, system
from orchestrate.errors import Refusal, exit_on_refusal
from orchestrate.plan import explain, sweep
from orchestrate.plan.invocation import Invocation
from orchestrate.runs.folder import shown
from orchestrate.runs.records import Attempt, Job, Size
from orchestrate.settings import LocalSettings
from orchestrate.task import environment, hydra_job, import_hooks, program, stacks, store, submitit_hooks, torch_hooks
from orchestrate.words import literal

_port: list[object] = []  # keeps it reserved


def set_environment() -> None:
    """Before the program is imported, as in a real rank."""
    idle = sorted(gpus.available(), key=lambda gpu: bool(gpu.pids) and not gpus.named_by_user())
    inherited = {**environment.without_stale(os.environ), environment.VISIBLE: idle[0].id if idle else ""}
    _port.append(listener := store.reserve_port(1, 1))
    job = Job(0, [], "", "local", Size(1, 1, len(idle[:1]), system.cores()), dataclasses.asdict(LocalSettings()))
    attempt = Attempt(0, "debug", "", system.ProcessId.own(), 1, *listener.getsockname())
    os.environ.clear()
    os.environ.update(inherited | environment.for_rank(inherited, job, attempt, 0))
    import_hooks.after_import("torch", lambda: torch_hooks.install(None, lambda: None))
    import_hooks.after_import("submitit", submitit_hooks.install)


class DebugLaunch:
    def __init__(self, invocation: Invocation, number: int) -> None:
        self._invocation, self._number = invocation, number

    def setup(self, *, hydra_context: Any, task_function: Any, config: DictConfig) -> None:
        """Runs the job and exits, before the sweeper can write to the real run's folder."""
        with exit_on_refusal():
            config = self._compose(config, hydra_context.config_loader)
        Path("outputs/debug").mkdir(parents=True, exist_ok=True)
        folder = os.path.abspath(tempfile.mkdtemp(prefix=f"{self._invocation.name}-", dir="outputs/debug"))
        os.environ[environment.JOB_DIR] = os.environ["SUBMITIT_FOLDER"] = folder
        with open_dict(config.hydra):
            config.hydra.job.num, config.hydra.job.id = self._number, "debug"
            config.hydra.sweep.dir = config.hydra.runtime.output_dir = literal(folder)
            config.hydra.sweep.subdir = "."
            config.hydra.launcher.nodes = config.hydra.launcher.tasks_per_node = 1
        print(f"debugging job {self._number} on one rank, in {shown(Path(folder))}", file=sys.stderr)
        script = self._invocation.program

        def task(cfg: DictConfig) -> None:
            try:
                if script and script.kind == "script":
                    sys.modules["__main__"] = types.ModuleType("__main__")
                    sys.argv = [script.target, *hydra_job.fill(script.argv, config, folder)]
                    program.execute(script, script.target)
                elif (result := task_function(cfg)) is not None:
                    print(f"job {self._number} returned {result!r}", file=sys.stderr)
            except bdb.BdbQuit:
                raise SystemExit(1) from None
            except Exception as error:
                print(stacks.render_exception(error), file=sys.stderr)
                pdb.post_mortem(error.__traceback__)
                raise SystemExit(1) from None

        own_logging = bool(script and script.kind == "script")
        run_job(task, config, "hydra.runtime.output_dir", None, hydra_context, configure_logging=not own_logging)
        raise SystemExit(0)

    def _compose(self, master: DictConfig, loader: Any) -> DictConfig:
        if not hydra_hooks.is_basic_sweeper(master.hydra.sweeper._target_):
            raise Refusal("--debug needs fixed values. Add hydra/sweeper=basic, and give the trial's overrides.")
        points = sweep.points(master, loader, master.hydra.launcher.get("max_jobs", LocalSettings.max_jobs))
        if not 0 <= self._number < len(points):
            raise Refusal(f"there is no job {self._number}. Give a --job from 0 to {len(points) - 1}.")

        def compose(overrides: list[str]) -> DictConfig:
            return loader.load_sweep_config(master, overrides)  # type: ignore[no-any-return]

        try:
            return compose(points[self._number])
        except explain.CONFIG_ERRORS as error:
            raise explain.refusal(error, points[self._number], compose, self._invocation.origins) from None
