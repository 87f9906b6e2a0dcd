"""Runs in the rank: the program's own MLflow run continues across attempts, and its scalars become metrics.

`mlflow.start_run` and the frameworks' loggers all end in one private client class, whose methods are wrapped here.
MLFLOW_RUN_ID would not do: the run must exist first, in the store and the experiment that the program chooses.
"""

import functools
import importlib
import inspect
import re
import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

from orchestrate.integrations.trackers import mlflow_outages
from orchestrate.integrations.trackers.job_runs import JobRuns
from orchestrate.job.rank import stop_signal
from orchestrate.training import metrics
from orchestrate.util import caveats, patching

_NAME_TAG = "mlflow.runName"
_NOT_FOUND = 404
_LONGEST_VALUE = 500


def install(runs: JobRuns, is_first_rank: bool) -> None:
    client = importlib.import_module("mlflow.tracking._tracking_service.client").TrackingServiceClient
    public = sys.modules["mlflow"].MlflowClient
    program = _Program(runs, is_first_rank)
    own: list[tuple[Any, str, Callable[..., Any]]] = [
        (client, "create_run", program.create_run),
        (client, "log_batch", program.log_batch),
        (client, "log_param", program.log_param),
        (client, "set_terminated", _set_terminated),
        (public, "log_metric", program.record_one),
        (public, "log_batch", program.record_several),
    ]
    for owner, name, _ in (*own, *mlflow_outages.wrappers(client)):
        getattr(owner, name)
    patching.wrap_all(mlflow_outages.wrappers(client))
    patching.wrap_all(own)


class _Program:
    def __init__(self, runs: JobRuns, is_first_rank: bool) -> None:
        self._runs = runs
        self._is_first_rank = is_first_rank
        self._earlier_params: dict[str, dict[str, str]] = {}  # Each run that was opened had these parameters then.
        self._note_use = functools.cache(runs.note_program_reports)

    def create_run(
        self,
        original: Any,
        client: Any,
        experiment_id: str,
        start_time: Any = None,
        tags: Any = None,
        run_name: Any = None,
    ) -> Any:
        if not self._is_first_rank:
            return mlflow_outages.stand_in_run(experiment_id)
        self._note_use()
        create = functools.partial(original, client, experiment_id, start_time)
        if "mlflow.parentRunId" in (tags or {}):  # A nested run is one of many, and the program's own matter.
            return create(tags, run_name)
        run = mlflow_outages.open_or_stand_in(
            lambda: open_run(client, create, self._runs, experiment_id, tags or {}, run_name), experiment_id
        )
        self._earlier_params[run.info.run_id] = run.data.params
        return run

    def log_param(
        self, original: Any, client: Any, run_id: str, key: str, value: Any, *args: Any, **kwargs: Any
    ) -> Any:
        return original(client, run_id, key, self._param_value(run_id, key, value), *args, **kwargs)

    def log_batch(
        self, original: Any, client: Any, run_id: str, metrics: Any = (), params: Any = (), *args: Any, **kwargs: Any
    ) -> Any:
        params = [type(each)(each.key, self._param_value(run_id, each.key, each.value)) for each in params]
        return original(client, run_id, metrics, params, *args, **kwargs)

    def _param_value(self, run_id: str, key: str, value: Any) -> Any:
        """MLflow raises if a parameter changes, and one such as a checkpoint's path does so with each attempt."""
        earlier = self._earlier_params.get(run_id, {}).get(key, str(value))
        if earlier == str(value):
            return value
        caveats.warn(f"MLflow keeps the first attempt's value of the parameter {key}, which has changed since")
        return earlier

    def record_one(self, original: Any, *args: Any, **kwargs: Any) -> Any:
        result = original(*args, **kwargs)
        given = inspect.signature(original).bind(*args, **kwargs).arguments
        self._record(given.get("step"), {given["key"]: given["value"]})
        return result

    def record_several(
        self, original: Any, client: Any, run_id: str, metrics: Any = (), *args: Any, **kwargs: Any
    ) -> Any:
        result = original(client, run_id, metrics, *args, **kwargs)
        steps: dict[int, dict[str, Any]] = defaultdict(dict)
        for metric in metrics:
            steps[metric.step][metric.key] = metric.value
        for step, values in steps.items():
            self._record(step, values)
        return result

    def _record(self, step: int | None, values: dict[str, Any]) -> None:
        if self._is_first_rank:
            self._note_use()
        metrics.record(step, {name: value for name, value in values.items() if not name.startswith("system/")})


def _set_terminated(original: Any, client: Any, run_id: str, status: Any = None, *args: Any, **kwargs: Any) -> Any:
    """An interrupted run has neither failed nor finished."""
    return original(client, run_id, "KILLED" if stop_signal.was_notified() else status, *args, **kwargs)


def open_run(
    client: Any, create: Callable[..., Any], runs: JobRuns, experiment_id: str, tags: dict[str, Any], name: str | None
) -> Any:
    """`create` makes a run in that experiment, from `tags` and `run_name`. `name` is the program's own."""
    name = name or tags.get(_NAME_TAG)
    place = runs.place_for(name)
    run = _earlier_run(client, runs.known_id(place), experiment_id)
    if run:
        client.update_run(run.info.run_id, status="RUNNING", name=name)
        entities = sys.modules["mlflow.entities"]
        client.log_batch(run.info.run_id, tags=[entities.RunTag(key, str(value)) for key, value in tags.items()])
    else:
        run = create(tags={"orchestrate.run": runs.group} | tags, run_name=name or runs.name)
    runs.note_opened(place, run.info.run_id, name)
    # A parameter cannot change, so these have a prefix that keeps them apart from the program's.
    values = {f"overrides.{valid_name(key)}": str(value)[:_LONGEST_VALUE] for key, value in runs.overrides.items()}
    param = sys.modules["mlflow.entities"].Param
    client.log_batch(run.info.run_id, params=[param(k, v) for k, v in values.items() if k not in run.data.params])
    return client.get_run(run.info.run_id)


def valid_name(name: str) -> str:
    return re.sub(r"[^\w./ -]|^[./]|/(?=[./]|$)", "_", name)[:200]


def _earlier_run(client: Any, id: str | None, experiment_id: str) -> Any:
    if id is None:
        return None
    try:
        run = client.get_run(id)
        if run.info.lifecycle_stage == "active" and run.info.experiment_id == str(experiment_id):
            return run
    except sys.modules["mlflow.exceptions"].MlflowException as error:
        if error.get_http_status_code() != _NOT_FOUND:
            raise
    caveats.warn(f"the job's MLflow run {id} is no longer in this experiment, so this attempt has a new one")
    return None
