"""Opens a job's MLflow run: the one of an earlier attempt, or a new one with the job's name and overrides."""

import re
import sys
from collections.abc import Callable
from typing import Any

from orchestrate.integrations.trackers.job_runs import JobRuns
from orchestrate.training import notices

_NAME_TAG = "mlflow.runName"
_NOT_FOUND = 404
_LONGEST_VALUE = 500


def open_run(
    client: Any, create: Callable[..., Any], runs: JobRuns, experiment_id: str, tags: dict[str, Any], name: str | None
) -> Any:
    """`create` makes a run in that experiment, from `tags` and `run_name`. `name` is the program's own."""
    name = name or tags.get(_NAME_TAG)
    place = runs.place_for(name)
    run = _earlier(client, runs.known_id(place), experiment_id)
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


def _earlier(client: Any, id: str | None, experiment_id: str) -> Any:
    if id is None:
        return None
    try:
        run = client.get_run(id)
        if run.info.lifecycle_stage == "active" and run.info.experiment_id == str(experiment_id):
            return run
    except sys.modules["mlflow.exceptions"].MlflowException as error:
        if error.get_http_status_code() != _NOT_FOUND:
            raise
    notices.warn(f"the job's MLflow run {id} is no longer in this experiment, so this attempt has a new one")
    return None
