"""A real sshd on loopback, with keys and a home of its own, and in a mount namespace, its own list of accounts."""

import contextlib
import os
import shlex
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil

SSHD = "/usr/sbin/sshd"
IS_POSSIBLE = os.geteuid() == 0 and os.path.exists(SSHD)
PASSWORD = "482913"
_PRIVATELY = """mount -t tmpfs tmpfs /run && mkdir /run/sshd && mount --bind passwd /etc/passwd &&
mount --bind shadow /etc/shadow && exec "$@" """


class Host:
    """The host that ssh knows as `box`, and through itself as a jump host, as `behind`.

    Its login shell alone has `orchestrate` on its PATH, and every rc file prints.
    """

    def __init__(self, folder, variables, second_factor=False):
        self.folder = Path(folder)
        self.home = Path(folder, "home")
        self.home.mkdir(parents=True)
        self._sshd = None
        self._reserved = socket.socket()  # While sshd is stopped, this keeps its port ours, and closed.
        self._reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._reserved.bind(("127.0.0.1", 0))
        self._port = self._reserved.getsockname()[1]
        for key in ("host_key", "key"):
            subprocess.run(["ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", self.folder / key], check=True)
        self._configure(variables, second_factor)
        self.use_shell("bash")
        self.put_on_path(Path(sys.executable).parent)
        self.ssh = ["ssh", "-F", str(self.folder / "ssh_config")]
        self.env = {"ORCHESTRATE_SSH": shlex.join(self.ssh), "SSH_ASKPASS": str(self.folder / "askpass")}
        self.env |= {"SSH_ASKPASS_REQUIRE": "force"}
        self.start()

    def _configure(self, variables, second_factor):
        here = self.folder
        secret = subprocess.check_output(["openssl", "passwd", "-6", PASSWORD], text=True).strip()
        settings = " ".join(f'"{name}={value}"' for name, value in variables.items())
        server = f"""ListenAddress 127.0.0.1:{self._port}
            HostKey {here}/host_key
            AuthorizedKeysFile {here}/key.pub
            AuthenticationMethods {"publickey,password" if second_factor else "publickey"}
            Banner {here}/banner
            SetEnv {settings}
            PidFile none
            PermitRootLogin yes
            PermitUserRC no
            StrictModes no
            UsePAM no
        """
        client = f"""Host behind
            ProxyJump box
        Host box behind
            HostName 127.0.0.1
            Port {self._port}
            User root
            IdentityFile {here}/key
            IdentitiesOnly yes
            IdentityAgent none
            UserKnownHostsFile {here}/known_hosts
            GlobalKnownHostsFile none
            UpdateHostKeys no
            KexAlgorithms curve25519-sha256
        """
        texts = {"sshd_config": server, "ssh_config": client, "banner": "Authorised use only\n", "asked": ""}
        texts["known_hosts"] = f"[127.0.0.1]:{self._port} {(here / 'host_key.pub').read_text()}"
        texts["shadow"] = f"root:{secret}:::::::\n"
        texts["askpass"] = f"#!/bin/sh\necho >>{here}/asked\necho {PASSWORD}\n"
        for name, text in texts.items():
            (here / name).write_text(text)
        (here / "askpass").chmod(0o755)

    def use_shell(self, shell):
        accounts = f"root:x:0:0::{self.home}:/bin/{shell}\nsshd:x:65533:65533::/run/sshd:/usr/sbin/nologin\n"
        (self.folder / "passwd").write_text(accounts)

    def put_on_path(self, folder):
        if "TEST_CLUSTER" in os.environ:  # That cluster may have a Slurm of its own.
            folder = f"{folder}:{os.environ['TEST_CLUSTER']}/bin"
        for name in (".bashrc", ".zshenv", ".cshrc"):
            (self.home / name).write_text("echo Welcome; printf 'no end of line'\n")
        for name in (".profile", ".zprofile"):
            (self.home / name).write_text(f"printf 'Your quota? '; read answer; export PATH={folder}:$PATH\n")
        (self.home / ".login").write_text(f"echo Your quota is fine\nsetenv PATH {folder}:$PATH\n")

    def start(self):
        config = str(self.folder / "sshd_config")
        command = ["unshare", "--mount", "sh", "-c", _PRIVATELY, "sh", SSHD, "-D", "-e", "-f", config]
        log = self.folder / "sshd.log"
        with log.open("wb") as file:
            self._sshd = psutil.Popen(command, cwd=self.folder, env={"PATH": os.defpath}, stderr=file)
        while "Server listening" not in log.read_text():
            assert self._sshd.poll() is None, log.read_text()
            time.sleep(0.01)

    def connections(self):
        """Return the processes that serve them."""
        return self._sshd.children()

    def cut(self):
        """End every connection, and wait until the laptop's ssh has noticed."""
        masters = [
            psutil.Process(each.pid)
            for each in psutil.net_connections("tcp4")
            if each.pid and each.raddr == ("127.0.0.1", self._port)
        ]
        for process in self.connections():
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        for master in masters:
            with contextlib.suppress(psutil.NoSuchProcess):
                while master.status() != psutil.STATUS_ZOMBIE:
                    time.sleep(0.01)

    def stop(self):
        if self._sshd.poll() is None:
            self.cut()
            self._sshd.terminate()
            self._sshd.wait()

    def close(self):
        self.stop()
        self._reserved.close()

    @property
    def passwords_typed(self):
        return len((self.folder / "asked").read_text())
