"""Reads what W&B's offline runs and MLflow's local store hold."""

import json
import struct

import pytest

QUIET = {
    "WANDB_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "MLFLOW_ALLOW_FILE_STORE": "true",
}
_BLOCK = 1 << 15


def mlflow_runs(project):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in QUIET.items():
            patch.setenv(name, value)
        import mlflow

        client = mlflow.MlflowClient(project.env["MLFLOW_TRACKING_URI"])
        found = []
        for run in client.search_runs([each.experiment_id for each in client.search_experiments()]):
            histories = {name: client.get_metric_history(run.info.run_id, name) for name in run.data.metrics}
            metrics = {name: sorted((point.step, point.value) for point in each) for name, each in histories.items()}
            about = {"id": run.info.run_id, "name": run.info.run_name, "status": run.info.status}
            found.append(about | {"params": run.data.params, "tags": run.data.tags, "metrics": metrics})
    return found


def wandb_runs(project):
    """Return what each offline start has written, oldest first."""
    from wandb.proto.wandb_internal_pb2 import Record

    def values(items):
        return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}

    found = []
    for path in sorted(project.path.glob("**/offline-run-*/*.wandb"), key=lambda path: path.stat().st_mtime):
        run = {"config": {}, "rows": []}
        for record in map(Record.FromString, _records(path.read_bytes())):
            if record.HasField("run"):
                run |= {"id": record.run.run_id, "name": record.run.display_name, "group": record.run.run_group}
                run["config"] |= values(record.run.config.update)
            run["config"] |= values(record.config.update)
            if record.HasField("history"):
                run["rows"].append(values(record.history.item))
        found.append(run)
    return found


def _records(data):
    """The file is a LevelDB log behind a header of 7 bytes. A record may be split over blocks."""
    offset = 7
    record = b""
    while offset + 7 <= len(data):
        room = -offset % _BLOCK
        if room and room < 7:
            offset += room
            continue
        _, size, kind = struct.unpack_from("<IHB", data, offset)
        record += data[offset + 7 : offset + 7 + size]
        offset += 7 + size
        if kind in (1, 4):  # It is a whole record, or the last part of one.
            yield record
            record = b""
