"""Gives each service's command the config's values, as text.

What is known only when an attempt starts, which is an address or the job's folder, stays a reference until then.
"""

import re
import shlex
from typing import Any

from omegaconf import MISSING, DictConfig, OmegaConf, open_dict, read_write
from omegaconf.errors import InterpolationKeyError, OmegaConfBaseException, UnsupportedInterpolationType

from orchestrate.launch.hydra import hydra_hooks, omegaconf_hooks
from orchestrate.launch.hydra.arguments import RESOLVERS, Nothing
from orchestrate.launch.shell_text import ShellText
from orchestrate.runs import addresses
from orchestrate.runs.service_settings import KEY
from orchestrate.util import environment
from orchestrate.util.errors import Refused

_JOB_DIR = "\0job folder\0"  # No value that a command can take has this in it.
_FOR_THE_SHELL = ("HOST", "PORT")


def launcher_values(config: DictConfig, names: list[str]) -> Any:
    """Return `hydra.launcher` as plain, resolved data, with the final commands of those services."""
    commands = _commands(omegaconf_hooks.clone(config), names)
    others = omegaconf_hooks.clone(config)
    with read_write(others), hydra_hooks.current_config(others):
        for name in commands:
            others.hydra.launcher.services[name].command = ""
        values: Any = OmegaConf.to_container(others.hydra.launcher, resolve=True, throw_on_missing=True)
    for name, command in commands.items():
        values["services"][name]["command"] = command
    return values


def _commands(config: DictConfig, names: list[str]) -> dict[str, str]:
    """`config` is a copy, which gets a mark in the place of the job's folder."""
    with read_write(config), open_dict(config), hydra_hooks.current_config(config):
        config.hydra.runtime.output_dir = _JOB_DIR
        if "job_dir" not in config.keys():  # noqa: SIM118
            config.job_dir = _JOB_DIR
        found = {name: _command(config.hydra.launcher.services, name, names) for name in names}
    return {name: command for name, command in found.items() if command is not None}


def _command(services: DictConfig, name: str, names: list[str]) -> str | None:
    """Return None for what is no text, which the check of the settings refuses."""
    service = services[name]
    if not isinstance(service, DictConfig):
        return None
    parent, template = _followed(service, "command")
    if not isinstance(template, str) or template == MISSING:
        return None
    key = f"{KEY}.{name}.command"
    shell = ShellText()
    for piece, is_interpolation in omegaconf_hooks.pieces(template):
        if not is_interpolation or piece[2:-1] in _FOR_THE_SHELL:
            shell.add_code(piece)
            continue
        try:
            _add(shell, _resolved(parent, piece))
        except (OmegaConfBaseException, ValueError) as error:
            problem = str(error).splitlines()[0].rpartition("while resolving interpolation: ")[2]
            if isinstance(error, InterpolationKeyError | UnsupportedInterpolationType):
                problem += f". If {piece} is meant for the shell, write \\{piece}"
            raise Refused(f"{key}: {problem}.") from None
    for target in addresses.REFERENCE.findall(str(shell)):
        other = addresses.required(key, target, names)
        if names.index(other) > names.index(name):
            raise Refused(f"{key} names service {other}, which starts later. Put {other} before {name}.")
    return str(shell)


def _followed(parent: DictConfig, key: str) -> tuple[DictConfig, Any]:
    """A command that is nothing but `${some.key}` is that key's shell text. Return it, and where it stands."""
    text = omegaconf_hooks.raw(parent, key)
    whole = re.fullmatch(r"\$\{((?P<above>\w[\w.-]*)\.)?(?P<key>[\w-]+)\}", str(text))
    if whole:
        other = OmegaConf.select(omegaconf_hooks.root(parent), whole["above"] or "")
        if isinstance(other, DictConfig) and whole["key"] in other.keys():  # noqa: SIM118
            return other, omegaconf_hooks.raw(other, whole["key"])
    return parent, text


def _resolved(parent: DictConfig, interpolation: str) -> Any:
    with hydra_hooks.more_resolvers({"if": RESOLVERS["if"]}):
        return omegaconf_hooks.resolved_within(parent, interpolation)


def _add(shell: ShellText, value: Any) -> None:
    if isinstance(value, Nothing):
        return
    text = str(OmegaConf.to_container(value, resolve=True) if OmegaConf.is_config(value) else value)
    if _JOB_DIR in text:
        parts = [shlex.quote(part) if part else "" for part in text.split(_JOB_DIR)]
        shell.add_value(text, as_word=f'"${environment.JOB_DIR}"'.join(parts))
    elif addresses.REFERENCE.fullmatch(text):
        shell.add_code(text)
    else:
        shell.add_value(text)
