"""`--debug` on one rank of this machine: the job is planned as in any launch, and then runs in this very process."""

import bdb
import os
import pdb
import pickle
import sys
import tempfile
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from hydra.core.utils import run_job
from omegaconf import DictConfig, open_dict

from orchestrate.backends.local.backend import LocalBackend
from orchestrate.backends.protocol import Sizing
from orchestrate.job.guard import rank_environment
from orchestrate.job.patches import submitit_hooks, torch_hooks
from orchestrate.job.rank import hydra_job, program
from orchestrate.job.supervisor import store
from orchestrate.launch import compose, services
from orchestrate.launch.compose import Planned, Planner, Point, Source, counting_from
from orchestrate.launch.hydra import callbacks
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Attempt, Job, Program, Size
from orchestrate.runs.settings import Settings
from orchestrate.util import environment, gpus, patching, stacks, system
from orchestrate.util.configs import literal
from orchestrate.util.errors import exit_on_refusal


class _OneRank(LocalBackend):
    def size(self, settings: Settings, sizing: Sizing) -> tuple[Size, str | None]:
        return Size(1, 1, min(1, len(gpus.available())), system.cores()), None


class DebugLauncher:
    run = None  # A debugged job has no run folder.
    was_set_up = False

    def __init__(self, request: LaunchRequest, known: Program, origins: Mapping[str, str]) -> None:
        """Set the rank's environment now, before the program is imported, as in a real rank."""
        self._request = request
        self._program = known
        self._origins = origins
        self._listener = store.reserve_port(1, 1)
        idle = sorted(gpus.available(), key=lambda gpu: bool(gpu.pids) and not gpus.named_by_user())
        self._spare_gpus = [gpu.id for gpu in idle[1:]]
        inherited = environment.without_stale(os.environ)
        gpus.show_only(inherited, [gpu.id for gpu in idle[:1]])
        job = Job(0, [], "", _OneRank.name, _OneRank().size(Settings(), Sizing(1))[0], Settings())
        attempt = Attempt(0, "debug", "", system.ProcessId.own(), 1, *self._listener.getsockname())
        os.environ.clear()
        os.environ.update(inherited | rank_environment.for_rank(inherited, job, attempt, 0))
        os.environ.update(submitit_hooks.local_variables("debug", ranks=1, rank=0))
        if any(override.endswith("hydra.launcher.rank_variables=false") for override in request.overrides):
            _drop_rank_variables()
        patching.after_import("torch", lambda: torch_hooks.install(None, lambda: None))
        patching.after_import("submitit", submitit_hooks.install)

    def setup(self, *, hydra_context: Any, task_function: Callable[[Any], Any], config: DictConfig) -> None:
        """Run the job and exit, before the sweeper can write to the real run's folder."""
        self.was_set_up = True
        with exit_on_refusal():
            planned, folder = self._plan(config, hydra_context.config_loader)
        if not planned.job.settings.rank_variables:
            _drop_rank_variables()
        config = pickle.loads(planned.config)[0]
        os.environ[environment.JOB_DIR] = os.environ["SUBMITIT_FOLDER"] = str(folder.path)
        with open_dict(config.hydra):
            config.hydra.job.id = "debug"
            config.hydra.sweep.dir = config.hydra.runtime.output_dir = literal(folder.path)
            config.hydra.sweep.subdir = "."
            config.hydra.launcher.nodes = config.hydra.launcher.tasks_per_node = 1
        print(f"debugging job {planned.job.number} on one rank, in {folder}", file=sys.stderr)
        if planned.job.settings.services:
            self._start_services(planned.job, config, folder)

        def task(cfg: DictConfig) -> None:
            try:
                if self._request.target.is_script:
                    script = replace(self._program, argv=hydra_job.fill(self._program.argv, config, str(folder.path)))
                    program.prepare(script)
                    program.execute(script)
                elif (result := task_function(cfg)) is not None:
                    print(f"job {planned.job.number} returned {result!r}", file=sys.stderr)
            except bdb.BdbQuit:
                raise SystemExit(1) from None
            except Exception as error:
                print(stacks.render_exception(error), file=sys.stderr)
                pdb.post_mortem(error.__traceback__)
                raise SystemExit(1) from None

        logs = not self._request.target.is_script
        if self._request.target.is_app:
            callbacks.mark_as_single_run(hydra_context)
        run_callbacks = callbacks.of_single_run(hydra_context)
        name = config.hydra.job.config_name
        run_callbacks.on_run_start(config=config, config_name=name)
        returned = run_job(task, config, "hydra.runtime.output_dir", None, hydra_context, configure_logging=logs)
        run_callbacks.on_run_end(config=config, config_name=name, job_return=returned)
        raise SystemExit(0)

    def _start_services(self, job: Job, config: DictConfig, folder: RunFolder) -> None:
        from orchestrate.launch import debug_services

        with exit_on_refusal():
            with services.kept_as_references(job.settings.services):
                late_env = hydra_job.env_set(config, job.late_env)
            debug_services.start(job, folder.path, self._spare_gpus, late_env)

    def _plan(self, master: DictConfig, loader: Any) -> tuple[Planned, RunFolder]:
        number = self._request.debug_job or 0
        point = compose.point_to_debug(master, loader, number)
        source = Source(master, loader, self._program, self._program.kind == "function", self._origins)
        (planned,) = Planner(source, RunFolder("outputs/debug"), _OneRank()).plan([Point(point)], counting_from(number))
        Path("outputs/debug").mkdir(parents=True, exist_ok=True)
        return planned, RunFolder(tempfile.mkdtemp(prefix=f"{self._request.run_name()}-", dir="outputs/debug"))


def _drop_rank_variables() -> None:
    for name in os.environ.keys() - environment.without_ranks(os.environ).keys():
        del os.environ[name]
