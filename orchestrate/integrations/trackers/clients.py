"""Runs in the sender: writes metrics to the job's run, through each tracker's public client."""

import functools
import itertools
import os
from collections.abc import Callable
from typing import NamedTuple, Protocol

from orchestrate.integrations.trackers import mlflow_program, wandb_program, wandb_steps
from orchestrate.integrations.trackers.job_runs import JobRuns
from orchestrate.runs.records import State
from orchestrate.util import environment

_BATCH = 1000


class Point(NamedTuple):
    name: str
    value: float
    step: float
    time: float


class Client(Protocol):
    def send(self, points: list[Point]) -> None:
        """Remove from the list those that the tracker has taken."""

    def close(self, state: State) -> None: ...


class _Wandb:
    def __init__(self, runs: JobRuns) -> None:
        import wandb

        os.environ.setdefault("WANDB_DIR", os.environ[environment.JOB_DIR])
        wandb_steps.install()
        self._run = wandb_program.open_run(wandb.init, runs, {"settings": {"console": "off"}})
        self._run.define_metric("*", step_metric="step")  # W&B's own step may not go back, as ours does at a restart.

    def send(self, points: list[Point]) -> None:
        for step, of_step in itertools.groupby(points, key=lambda point: point.step):
            self._run.log({point.name: point.value for point in of_step} | {"step": step})
        points.clear()

    def close(self, state: State) -> None:
        self._run.finish(exit_code=int(state is State.FAILED))


class _Mlflow:
    def __init__(self, runs: JobRuns) -> None:
        import mlflow

        self._client = mlflow.MlflowClient()
        self._id = os.environ.get("MLFLOW_RUN_ID", "")
        if not self._id:
            experiment_id = os.environ.get("MLFLOW_EXPERIMENT_ID", "0")
            name = os.environ.get("MLFLOW_EXPERIMENT_NAME")
            if name:
                experiment_id = mlflow.set_experiment(name).experiment_id
            create = functools.partial(self._client.create_run, experiment_id)
            self._id = mlflow_program.open_run(self._client, create, runs, experiment_id, {}, None).info.run_id

    def send(self, points: list[Point]) -> None:
        from mlflow.entities import Metric

        while batch := points[:_BATCH]:
            values = [
                Metric(mlflow_program.valid_name(p.name), p.value, int(p.time * 1000), int(p.step)) for p in batch
            ]
            self._client.log_batch(self._id, values, synchronous=True)
            del points[:_BATCH]

    def close(self, state: State) -> None:
        self._client.set_terminated(
            self._id, {State.COMPLETED: "FINISHED", State.FAILED: "FAILED"}.get(state, "KILLED")
        )


KINDS: dict[str, Callable[[JobRuns], Client]] = {"wandb": _Wandb, "mlflow": _Mlflow}
