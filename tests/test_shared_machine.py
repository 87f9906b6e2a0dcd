"""Ordinary users beside each other. They exist only as ids, which root can take on."""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, Project, stand_in_gpus

pytestmark = [pytest.mark.slow, pytest.mark.skipif(os.geteuid() != 0, reason="acting as other users needs root")]
WAITS = "print('up', os.environ['ORCHESTRATE_SOCKETS'])\nwhile not os.path.exists('go'):\n    time.sleep(0.05)"


class User(Project):
    def __init__(self, shared, id):
        super().__init__(shared / str(id))
        self.id = id
        self.leases = Path(f"/tmp/orchestrate-{id}")
        os.chown(self.path, id, id)
        self.env |= stand_in_gpus(1) | {"HOME": str(self.path), "USER": f"user{id}", "ORCHESTRATE_LEASE_DIR": None}

    def start(self, *args, **options):
        # Python may be installed in root's home, so they may read everything. Writing is their own affair.
        reading = ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        become = ["setpriv", f"--reuid={self.id}", f"--regid={self.id}", "--clear-groups", *reading]
        return self.spawn(*become, sys.executable, ROOT / "launch.py", *args, **options)


@pytest.fixture
def users():
    with tempfile.TemporaryDirectory(dir="/tmp") as shared:
        os.chmod(shared, 0o1777)
        made = [User(Path(shared), 3_000_000 + 2 * os.getpid() + n) for n in range(2)]
        yield *made, Path(shared)
        with contextlib.ExitStack() as stack:
            for user in made:
                stack.callback(shutil.rmtree, user.leases, ignore_errors=True)
                stack.callback(user.close)


def test_two_users_run_at_once_and_cannot_steer_each_others_runs(users):
    first, second, _ = users
    launches = [user.start("-l", "--app", user.app(WAITS), "hydra.sweep.dir=run") for user in (first, second)]
    for launch in launches:
        launch.shows("up")
    sockets = Path(launches[0].out.split()[-1]).stat()
    assert (sockets.st_uid, sockets.st_mode & 0o777) == (first.id, 0o700)
    theirs = first.path / "run"
    assert "1 running" in second.run("status", theirs).out
    for verb in ("cancel", "stacks", "resume"):
        assert "another user's" in second.refused(verb, theirs)
    for user, launch in zip((first, second), launches, strict=True):
        user.write("go", "")
        launch.ends(0)


def test_an_ordinary_user_trains(users):
    users[0].run("-l", "-n1", "task.epochs=1", env={"CUDA_VISIBLE_DEVICES": ""})
    assert users[0].jobs()[0]["result"] > 0.5


@pytest.mark.parametrize("planted", ["run folder", "link", "lease folder"])
def test_what_another_user_planted_in_a_shared_folder_is_refused(users, planted):
    victim, other, shared = users
    trap = victim.leases if planted == "lease folder" else shared / "run"
    if planted == "link":
        trap.symlink_to(victim.path)
    else:
        trap.mkdir()
        trap.chmod(0o777)
    os.lchown(trap, other.id, other.id)
    said = victim.refused("-l", "--app", victim.app("pass"), f"hydra.sweep.dir={shared}/run")
    assert str(trap) in said
    assert not (victim.path / ".orchestrate").exists()


def test_status_from_another_container_does_not_take_a_live_job_for_dead(project):
    launch = project.start("-l", "--app", project.app(WAITS))
    launch.shows("up /")
    container = ["unshare", "--pid", "--fork", "--mount-proc"]
    assert "1 running" in project.spawn(*container, sys.executable, ROOT / "launch.py", "status").ends().out
    project.write("go", "")
    launch.ends(0)
