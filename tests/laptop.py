"""A project on a laptop that stands in for a Mac, with a host to launch on."""

import contextlib
import io
import json
import os
import subprocess
import sys

import pytest
import ssh_host
from harness import ROOT, Project

from orchestrate.cli import flags
from orchestrate.remote import interface as remote
from orchestrate.util.errors import Refused

_MAC = ROOT / "tests/stand_ins/mac"
# The host's package counts as installed from a wheel, so that a snapshot does not copy this checkout.
_COMMAND = f"""#!{sys.executable}
from orchestrate.cli.main import main
from orchestrate.launch import snapshot

snapshot._editable_installs = lambda path: []
main()
"""
WAITS = """
    import os, pathlib, time
    print("started", flush=True)
    while not pathlib.Path(os.environ["HOME"], "go").exists():
        time.sleep(0.05)
"""


class Laptop(Project):
    def __init__(self, path, host_folder, second_factor=False):
        super().__init__(path)
        passed_on = ("TEST_MARK", "CUDA_VISIBLE_DEVICES", "SLURM_CONF")
        variables = {name: self.env[name] for name in passed_on}
        self.host = ssh_host.Host(host_folder, variables | {"ORCHESTRATE_LEASE_DIR": host_folder}, second_factor)
        self._install_on_host()
        self.there = self.host.home / "orchestrate-projects" / self.path.name
        self.env |= self.host.env | {"PYTHONPATH": str(_MAC), "PATH": f"{_MAC}:{os.defpath}"}
        self.env["SLURM_CONF"] = os.devnull

    def _install_on_host(self):
        command = self.host.folder / "bin/orchestrate"
        command.parent.mkdir()
        command.write_text(_COMMAND)
        command.chmod(0o755)
        self.host.put_on_path(f"{command.parent}:{os.path.dirname(sys.executable)}")

    def launch(self, *args, **options):
        return self.run("-l", "--on", "box", *args, **options)

    @contextlib.contextmanager
    def in_this_process(self):
        """Let the test's own process be the laptop, which saves starting an interpreter."""
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(self.path)
            for name in (*self.host.env, "PATH", "TEST_MARK", "XDG_STATE_HOME"):
                patch.setenv(name, self.env[name])
            yield

    def ask(self, *args, code=0):
        """Run a subcommand in this process, and return all that it has printed."""
        argv = list(map(str, args))
        with self.in_this_process(), contextlib.redirect_stdout(io.StringIO()) as out, contextlib.redirect_stderr(out):
            try:
                status = remote.run_subcommand(argv, flags.parse(argv))
            except Refused as refusal:
                print(refusal)
                status = 2
        assert status == code, out.getvalue()
        return out.getvalue()

    def status(self, *args):
        printed = self.ask("status", "--json", *args)
        return json.loads(printed[printed.index("{\n") :])

    def states(self, *args):
        return [job["state"] for job in self.jobs(*args)]

    def git(self, *args):
        command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *args]
        return subprocess.check_output(command, cwd=self.path, text=True).strip()

    def let_go(self):
        (self.host.home / "go").touch()

    def runs_there(self):
        return sorted(marker.parent for marker in self.host.home.rglob(".orchestrate"))

    def close(self):
        self.let_go()
        self.host.close()
        super().close()


def laptop_in(folder, **options):
    if not ssh_host.IS_POSSIBLE:
        reason = "needs root and Debian's openssh-server, rsync, zsh and tcsh"
        if os.environ.get("REQUIRE_SSHD"):
            pytest.fail(reason)
        pytest.skip(reason)
    return contextlib.closing(Laptop(folder / "my project", folder / "host", **options))
