"""The refusal for a host that lacks this version, with a line that installs it. Nothing here runs that line."""

import json
import shlex
import urllib.parse
from pathlib import Path

from orchestrate import __version__
from orchestrate.remote import ssh
from orchestrate.util.system import PACKAGE

_NAME = "hydra-orchestrate"
_PARTS = ["pyproject.toml", "README.md", "orchestrate", "hydra_plugins", "conf"]


def refusal(place: ssh.Place, version_there: str | None, said: str) -> ssh.Unreachable:
    """Explain why the host's command did not get ready. It has `said` these last lines."""
    if version_there == __version__:
        return ssh.Unreachable(f"orchestrate does not start on {place.host}.{said}")
    if version_there:
        return ssh.Unreachable(
            f"{place.host} has orchestrate {version_there}, and this machine has {__version__}. "
            f"Both need the same version.\nThis installs {__version__} there, in {place.folder}/.venv. "
            f"If that environment is new, add your program's own packages:\n  {_install_line(place)}"
        )
    return ssh.Unreachable(
        f"orchestrate is missing or too old on {place.host}, in {place.folder}/.venv/bin or else on the login "
        f"shell's PATH.{said}\nThis installs it there. Then add your program's own packages:\n  {_install_line(place)}"
    )


def _install_line(place: ssh.Place) -> str:
    there = shlex.quote(place.folder)
    steps = [f"mkdir -p {there}", f"cd {there}", "python3 -m venv .venv"]
    source = _source()
    if isinstance(source, str):
        steps.append(f".venv/bin/pip install {shlex.quote(source)}")
        return _on_host(place, steps)

    # The source is only on this machine, so tar takes it along.
    copy = f"./.venv/{_NAME}"
    steps += [f"rm -rf {copy}", f"mkdir {copy}", f"tar -xf - -C {copy}"]
    if source.is_dir():
        tar = ["tar", "-cf", "-", "-C", str(source), *_PARTS]
        steps.append(f".venv/bin/pip install {copy}")
    else:
        tar = ["tar", "-cf", "-", "-C", str(source.parent), source.name]
        steps.append(f".venv/bin/pip install {copy}/{shlex.quote(source.name)}")
    return f"{shlex.join(tar)} | {_on_host(place, steps)}"


def _on_host(place: ssh.Place, steps: list[str]) -> str:
    return f"{ssh.program()} {shlex.join([place.host, ' && '.join(steps)])}"


def _source() -> Path | str:
    """Return the checkout or the file that this package came from, or else its requirement."""
    from importlib.metadata import distribution

    if all((PACKAGE.parent / part).exists() for part in _PARTS):
        return PACKAGE.parent
    installed = distribution(_NAME)
    origin = json.loads(installed.read_text("direct_url.json") or "{}")
    url: str = origin.get("url", "")
    if "vcs_info" in origin:
        return f"{origin['vcs_info']['vcs']}+{url}@{origin['vcs_info']['commit_id']}"
    if url.startswith("file:"):
        return Path(urllib.parse.unquote(urllib.parse.urlparse(url).path))
    return url or f"{_NAME}=={installed.version}"
