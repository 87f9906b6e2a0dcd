"""Runs in the rank: an MLflow server that is down or slow costs the program a warning, and not its job.

While the server is away, what the program writes is discarded. A run that cannot be opened is replaced by a stand-in
that takes everything and keeps nothing, which is also what the ranks other than the first get.
"""

import functools
import importlib
import inspect
import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from orchestrate.integrations.trackers.job_runs import describe
from orchestrate.util import caveats, environment

_STAND_IN = "0" * 32
_REST_S = 60  # After a failure, the server is left alone for this long.
_SLOW_S = 1
_WRITES = ("log_metric", "log_param", "log_batch", "log_inputs", "set_tag", "set_terminated", "update_run")


@dataclass
class _Server:
    away_until: float = 0
    is_opening: bool = False  # A run is being opened, which must fail or succeed as a whole.
    slow_calls: int = 0


_server = _Server()


def wrappers(client: Any) -> list[tuple[Any, str, Callable[..., Any]]]:
    """Return an entry for each method of the client, with what it does in place of reaching the server."""
    instead: dict[str, Callable[[dict[str, Any]], Any]] = dict.fromkeys(_WRITES, _discard)
    instead |= dict.fromkeys(("log_artifact", "log_artifacts"), _keep_artifact)
    instead |= dict.fromkeys(("get_experiment", "get_experiment_by_name"), _stand_in_experiment)
    instead["get_run"] = lambda given: stand_in_run("0", given["run_id"])
    return [(client, name, functools.partial(_call, substitute)) for name, substitute in instead.items()]


def open_or_stand_in(open_run: Callable[[], Any], experiment_id: str) -> Any:
    if time.monotonic() >= _server.away_until:
        _server.is_opening = True
        try:
            return open_run()
        except Exception as error:
            _note_outage(error)
        finally:
            _server.is_opening = False
    return stand_in_run(experiment_id)


def stand_in_run(experiment_id: str, id: str = _STAND_IN) -> Any:
    entities = sys.modules["mlflow.entities"]
    fields = {
        "run_id": id,
        "experiment_id": experiment_id,
        "user_id": "",
        "status": "RUNNING",
        "start_time": 0,
        "end_time": None,
        "lifecycle_stage": "active",
        "artifact_uri": _artifacts().as_uri(),
    }
    if not hasattr(entities, "RunOutputs"):  # MLflow 2
        return entities.Run(entities.RunInfo(run_uuid=id, **fields), entities.RunData(), entities.RunInputs([]))
    return entities.Run(entities.RunInfo(**fields), entities.RunData(), entities.RunInputs([]), entities.RunOutputs([]))


def _call(substitute: Callable[[dict[str, Any]], Any], original: Any, *args: Any, **kwargs: Any) -> Any:
    if _server.is_opening:
        return original(*args, **kwargs)
    given = inspect.signature(original).bind(*args, **kwargs).arguments
    began = time.monotonic()
    # The run's end is tried even in an outage, or the run would show as running for ever.
    is_due = began >= _server.away_until or original.__name__ == "set_terminated"
    if given.get("run_id") == _STAND_IN or not is_due:
        return substitute(given)
    try:
        result = original(*args, **kwargs)
    except Exception as error:
        _note_outage(error)
        return substitute(given)
    if original.__name__ in ("log_metric", "log_batch"):
        _note_duration(time.monotonic() - began)
    return result


def _note_outage(error: Exception) -> None:
    """Raise an error that is the program's own fault, such as a name that MLflow does not allow."""
    is_mlflows = isinstance(error, sys.modules["mlflow.exceptions"].MlflowException)
    status = error.get_http_status_code() if is_mlflows else 0  # type: ignore[attr-defined]
    if not (status >= 500 or status == 429 or isinstance(error, sys.modules["requests"].RequestException)):
        raise error
    if not _server.away_until:
        caveats.warn(f"MLflow is not available, and lacks what is logged until it is back ({describe(error)})")
    _server.away_until = time.monotonic() + _REST_S


def _note_duration(seconds: float) -> None:
    _server.slow_calls = _server.slow_calls + 1 if seconds > _SLOW_S else 0
    if _server.slow_calls > 1 and "MLFLOW_ENABLE_ASYNC_LOGGING" not in os.environ:
        os.environ["MLFLOW_ENABLE_ASYNC_LOGGING"] = "true"
        caveats.warn("MLflow is slow, so it gets the rest of this attempt's metrics in the background")


def _discard(given: dict[str, Any]) -> Any:
    if given.get("synchronous", True):
        return None
    return importlib.import_module("mlflow.utils.async_logging.run_operations").RunOperations([])


def _stand_in_experiment(given: dict[str, Any]) -> Any:
    _server.away_until = float("inf")  # If the server came back, the run would land in the wrong experiment.
    return sys.modules["mlflow.entities"].Experiment(
        given.get("experiment_id", "0"), given.get("name", ""), "", "active"
    )


def _keep_artifact(given: dict[str, Any]) -> None:
    """The file may be a temporary one, so a copy stays in the job's folder."""
    if os.environ.get("RANK", "0") != "0":
        return
    source = given.get("local_path") or given["local_dir"]
    folder = _artifacts() / (given.get("artifact_path") or "")
    folder.mkdir(parents=True, exist_ok=True)
    if os.path.isdir(source):
        shutil.copytree(source, folder, dirs_exist_ok=True)
    else:
        shutil.copy(source, folder)
    caveats.warn(f"the artifacts that MLflow could not take are in {_artifacts()}")


def _artifacts() -> Path:
    return Path(os.environ[environment.JOB_DIR], "mlflow-artifacts")
