"""`doctor` where there are GPUs. Its trials and its waits are stand-ins."""

import os
import socket
import subprocess
import time
from types import SimpleNamespace

import pytest
import torch

from orchestrate.cli.doctor import checkup, command, facts
from orchestrate.runs.records import Size, State
from orchestrate.util import gpus


def problems(monkeypatch, error_of):
    variables = {"RANK": "0", "WORLD_SIZE": "1", "GROUP_WORLD_SIZE": "1", "ORCHESTRATE_GPUS": "0"}
    monkeypatch.setattr(os, "environ", os.environ | variables)
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(checkup, "_node_facts", lambda _: [])
    monkeypatch.setattr(checkup, "_interfaces", lambda: ["ib0"])
    monkeypatch.setattr(checkup, "_try", lambda trial, _: error_of(trial))
    found = checkup.check(SimpleNamespace(data=SimpleNamespace(workers=1)))
    return [text for level, text in found if level == "PROBLEM"]


def test_gloo_is_checked_although_nccl_passes(monkeypatch):
    (found,) = problems(monkeypatch, lambda trial: None if trial.backend == "nccl" or trial.env else "connectFullMesh")
    assert "with gloo failed" in found
    assert "It passed with GLOO_SOCKET_IFNAME=ib0" in found


def test_a_fault_of_gloos_own_does_not_hide_one_of_the_gpus(monkeypatch):
    needs = {"gloo": "GLOO_SOCKET_IFNAME", "nccl": "NCCL_P2P_DISABLE"}
    of_gloo, of_nccl = problems(monkeypatch, lambda trial: None if needs[trial.backend] in trial.env else "no")
    assert "GLOO_SOCKET_IFNAME=ib0" in of_gloo
    assert "NCCL_P2P_DISABLE=1" in of_nccl


def test_an_old_driver_is_not_taken_for_a_firewall(monkeypatch):
    error = "The NVIDIA driver on your system is too old (found version 12040)."
    (found,) = problems(monkeypatch, lambda trial: error if trial.backend == "nccl" else None)
    assert "newer driver" in found
    assert "firewall" not in found


@pytest.mark.parametrize(("start_s", "sum_s", "error"), [(60, 0, None), (0, 600, "its sum had not ended")])
def test_nccl_may_start_slowly_but_not_hang(monkeypatch, start_s, sum_s, error):
    """Time runs 50 times as fast."""
    monkeypatch.setattr(os, "environ", os.environ | {"WORLD_SIZE": "1"})
    monkeypatch.setattr(socket.socket, "settimeout", lambda self, s: socket.SocketType.settimeout(self, s / 50))
    monkeypatch.setattr(checkup, "_start", lambda *_: time.sleep(start_s / 50))
    monkeypatch.setattr(checkup, "_all_reduce", lambda *_: time.sleep(sum_s / 50))
    found = checkup._try(checkup.Trial("nccl"), "first")
    assert error in found if error else found is None


@pytest.mark.parametrize(("state", "count"), [(State.RUNNING, 8), (State.RUNNING, 0), (State.PENDING, 8)])
def test_only_a_job_that_runs_on_gpus_gets_more_than_a_minute(monkeypatch, state, count):
    def communicate(timeout):
        if timeout < 300:
            raise subprocess.TimeoutExpired("launch", timeout)
        return None, b"done"

    job = SimpleNamespace(state=state, job=SimpleNamespace(size=Size(1, 8, count)))
    monkeypatch.setattr(command.control, "survey", lambda _: [job])
    if (state, count) == (State.RUNNING, 8):
        assert command._wait_for(SimpleNamespace(communicate=communicate), None) == b"done"
    else:
        with pytest.raises(subprocess.TimeoutExpired):
            command._wait_for(SimpleNamespace(communicate=communicate), None)


def test_nvml_without_persistence_mode_is_slow_and_not_stuck(monkeypatch):
    monkeypatch.setattr(command, "_SLOW_NVML_S", 0.01)
    monkeypatch.setattr(gpus, "available", lambda: time.sleep(0.05) or [gpus.Gpu("0")])
    monkeypatch.setattr(facts, "of_gpu", lambda _: ("ok", "idle"))
    idle, slow = command._gpus()
    assert idle == ("ok", "idle")
    assert slow.level == "warning"
    assert "persistence mode" in slow.text
