"""Puts our launcher in the place of whichever one a Hydra program's config selects."""

import argparse
from collections.abc import Callable
from typing import Any

from hydra.types import RunMode
from omegaconf import OmegaConf

from orchestrate import hydra_hooks
from orchestrate.cli import flags
from orchestrate.errors import exit_on_refusal
from orchestrate.plan import explain
from orchestrate.plan.invocation import Invocation, key_of
from orchestrate.settings import SETTINGS

_REPLACED = ("submitit_local", "submitit_slurm", "orchestrate_local", "orchestrate_slurm")
_HYDRAS_SWEEP_DIR = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"


class Takeover:
    """Its hooks run in this order, from within the program's call of its `@hydra.main` function."""

    def __init__(self, options: argparse.Namespace, invocation: Invocation) -> None:
        self._options, self._invocation = options, invocation
        self._backend = options.backend or "local"
        self.hydra_was_called = self._composed = False

    def install(self) -> None:
        if self._options.debug:
            from orchestrate.cli import debug

            debug.set_environment()
        hydra_hooks.intercept_main(self._on_main)
        hydra_hooks.intercept_multirun(self._on_multirun)
        hydra_hooks.use_launcher(self._make_launcher)

    def _on_main(self, proceed: Callable[..., None], arguments: dict[str, Any]) -> None:
        self.hydra_was_called = True
        hydra_hooks.read_config_files_once()
        if self._invocation.built_in:
            hydra_hooks.default_package("site", "hydra.launcher")
        for name in _REPLACED:  # a config that builds on any of them keeps its keys
            hydra_hooks.replace_launcher_config(name, SETTINGS[self._backend])
        overrides = arguments["args"].overrides
        if self._options.shows and any(key_of(override).startswith("hydra.launcher.") for override in overrides):
            overrides.insert(0, f"hydra/launcher=orchestrate_{self._backend}")
        proceed(**arguments)

    def _on_multirun(self, loader: Any, config_name: str | None, given: list[str], proceed: Callable[..., Any]) -> Any:
        def compose(overrides: list[str]) -> Any:
            return loader.load_configuration(config_name, overrides, RunMode.MULTIRUN)

        options, name = self._options, str(self._invocation.name)
        ours = [] if options.app else [f"hydra.job.name={flags.quoted(name)}"]
        if options.app or options.config_name or options.config_path:
            ours += _our_overrides(compose, given, self._backend, name)
        elif options.script:  # no config to look at; conf/ needs neither of these
            ours += [f"hydra/launcher=orchestrate_{self._backend}", _run_folder(name)]
        with exit_on_refusal():
            try:
                return proceed([*ours, *given])
            except explain.CONFIG_ERRORS as error:
                if self._composed:  # so this is the sweeper's error
                    raise
                raise explain.refusal(error, given, lambda o: compose([*ours, *o]), self._invocation.origins) from None

    def _make_launcher(self) -> Any:
        self._composed = True
        if self._options.debug:
            from orchestrate.cli.debug import DebugLaunch

            return DebugLaunch(self._invocation, self._options.job or 0)
        from orchestrate.launcher import Launch

        return Launch(self._backend, self._invocation)


def _our_overrides(compose: Callable[[list[str]], Any], overrides: list[str], backend: str, name: str) -> list[str]:
    """Select our launcher and our run folder, where the program's config has no say of its own."""
    select = f"hydra/launcher=orchestrate_{backend}"
    others = [override for override in overrides if not key_of(override).startswith("hydra.launcher")]
    hydra: Any = {"launcher": {}, "sweep": {"dir": _HYDRAS_SWEEP_DIR}}
    for attempt in (others, [select, *others]):  # its config may set launcher keys without selecting a launcher
        try:
            hydra = OmegaConf.to_container(compose(attempt).hydra, resolve=False)
            ours = attempt[: len(attempt) - len(others)]
            break
        except explain.CONFIG_ERRORS:
            ours = [select]
    if not ours and not any(word in hydra["launcher"].get("_target_", "") for word in ("orchestrate", "submitit")):
        ours = [select]
    if hydra["sweep"]["dir"] == _HYDRAS_SWEEP_DIR:
        ours.append(_run_folder(name))
    return ours


def _run_folder(name: str) -> str:
    """The same pattern as in conf/config.yaml."""
    return "hydra.sweep.dir=" + flags.quoted(f"outputs/{name}/")[:-1] + "${now:%Y-%m-%d_%H-%M-%S}'"
