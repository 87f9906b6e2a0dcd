"""Stands in for the driver. GPUS names a JSON file: [{"uuid": ..., "pids": [...], "mig": [...]}, ...]."""

import json
import os
from pathlib import Path
from types import SimpleNamespace


class NVMLError(Exception):
    pass


def _devices():
    return json.loads(Path(os.environ["GPUS"]).read_text())


def nvmlInit():
    _devices()


def nvmlShutdown():
    pass


def nvmlDeviceGetCount():
    return len(_devices())


def nvmlDeviceGetHandleByIndex(index):
    return _devices()[index]


def nvmlDeviceGetMigMode(device):
    if "mig" not in device:
        raise NVMLError("not supported")
    return [1, 1]


def nvmlDeviceGetMaxMigDeviceCount(device):
    return 7


def nvmlDeviceGetMigDeviceHandleByIndex(device, index):
    if index >= len(device["mig"]):
        raise NVMLError("not found")
    return {"uuid": device["mig"][index]}


def nvmlDeviceGetComputeMode(device):
    return device.get("mode", 0)


def nvmlDeviceGetUUID(device):
    return device["uuid"]


def nvmlDeviceGetName(device):
    return "Stand-in"


def nvmlDeviceGetComputeRunningProcesses(device):
    return [SimpleNamespace(pid=pid) for pid in device.get("pids", [])]


def nvmlDeviceGetHandleByUUID(uuid):
    return next(device for device in _devices() if device["uuid"] == uuid)


def nvmlDeviceGetMemoryInfo(device):
    return SimpleNamespace(used=device.get("used", 0), total=80 << 30)


def nvmlDeviceGetUtilizationRates(device):
    return SimpleNamespace(gpu=device.get("percent", 0))
