"""The trackers' documented variables that a job gets. Those that the user has set stay as they are."""

from collections.abc import Mapping

from orchestrate.integrations.trackers.job_runs import JobRuns

# By default MLflow tries for over four minutes at each call, and W&B waits without end for its last upload.
_PATIENCE = {
    "wandb": {"WANDB_INIT_TIMEOUT": "30", "WANDB_FINISH_TIMEOUT": "300"},
    "mlflow": {"MLFLOW_HTTP_REQUEST_MAX_RETRIES": "2", "MLFLOW_HTTP_REQUEST_TIMEOUT": "15"},
}


def for_rank(tracker: str, runs: JobRuns, is_first_rank: bool, env: Mapping[str, str]) -> dict[str, str]:
    """Return the variables to set. They also reach a program that is not Python's, or that the rank starts."""
    defaults = dict(_PATIENCE[tracker])
    if tracker == "wandb":
        defaults |= {"WANDB_RUN_ID": runs.id_to_give(0), "WANDB_RESUME": "allow"}
        defaults |= {"WANDB_NAME": runs.name, "WANDB_RUN_GROUP": runs.group}
    found = {name: value for name, value in defaults.items() if name not in env}
    if tracker == "wandb" and not is_first_rank and env.get("WANDB_MODE") != "shared":
        found["WANDB_MODE"] = "disabled"
    return found
