import os
import sys

import pytest
from harness import ROOT

from orchestrate.cli.doctor import checkup

pytestmark = pytest.mark.slow


def climb(backend, passes):
    passed = []
    while trial := checkup.next_trial(backend, ["eth0", "ib0"], passed):
        passed.append(passes(trial))
    fix = checkup.first_fix(backend, ["eth0", "ib0"], passed)
    return fix and fix.env, len(passed)


@pytest.mark.parametrize(
    ("needs", "fix", "trials"),
    [
        ("NCCL_P2P_DISABLE", {"NCCL_P2P_DISABLE": "1"}, 3),
        ("NCCL_SHM_DISABLE", {"NCCL_P2P_DISABLE": "1", "NCCL_SHM_DISABLE": "1"}, 4),
        ("NCCL_CUMEM_HOST_ENABLE", {"NCCL_CUMEM_HOST_ENABLE": "0"}, 5),
        ("NCCL_SOCKET_IFNAME", {"NCCL_SOCKET_IFNAME": "eth0"}, 6),
        ("a miracle", None, 7),
    ],
)
def test_the_trials_find_what_nccl_needs(needs, fix, trials):
    assert climb("nccl", lambda trial: trial.backend == "gloo" or needs in trial.env) == (fix, trials)


def test_when_gloo_fails_too_only_interfaces_are_tried():
    found = climb("nccl", lambda trial: "ib0" in trial.env.values())
    assert found == ({"NCCL_SOCKET_IFNAME": "ib0", "GLOO_SOCKET_IFNAME": "ib0"}, 4)


def test_a_sound_set_up_takes_one_trial():
    assert climb("nccl", lambda _: True) == climb("gloo", lambda _: True) == ({}, 1)


def test_a_sound_machine_passes_and_the_users_run_stays_the_latest(project):
    project.run("-l", "--script", project.write("mine.py", "pass"))
    said = project.run("doctor", "-l", env={"RANK": "3"}).out
    assert "an all-reduce over 2 rank(s) with gloo passed" in said
    assert "another job's variables (RANK)" in said
    assert project.status()["name"] == "mine"


@pytest.mark.long  # test_doctor_gpus.py checks the same finding in CI, with stand-ins for the trials.
def test_a_wrong_interface_is_found_with_its_fix(project):
    said = project.run("doctor", "-l", env={"GLOO_SOCKET_IFNAME": "nope0"}, code=1).out
    assert "It passed with GLOO_SOCKET_IFNAME=lo" in said


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
@pytest.mark.long
def test_a_tiny_dev_shm_is_found_and_named_in_a_verdict(project):
    def with_tiny_shm(*args):
        script = 'mount -t tmpfs -o size=1m tmpfs /dev/shm && exec "$@"'
        return project.spawn(
            "unshare", "--mount", "sh", "-c", script, "-", sys.executable, ROOT / "launch.py", *args
        ).ends(1)

    assert "PROBLEM /dev/shm has 1 MB free" in with_tiny_shm("doctor", "-l").out
    app = project.app("list(torch.utils.data.DataLoader([torch.ones(1 << 20)] * 2, num_workers=1))", "import torch")
    assert "/dev/shm is full" in with_tiny_shm("-l", "--app", app).err
