"""Puts our launcher in the place of whichever one a Hydra program's config selects."""

from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import OmegaConf

from orchestrate import backends
from orchestrate.hydra import hydra_hooks, schema
from orchestrate.plan import explain, lineage
from orchestrate.plan.request import Request
from orchestrate.util.errors import exit_on_refusal
from orchestrate.util.words import key_of, quoted

# A config that builds on any of these keeps its keys.
_REPLACED = ("submitit_local", "submitit_slurm", *(f"orchestrate_{name}" for name in backends.KINDS))
_HYDRAS_SWEEP_DIR = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"
Compose = Callable[[list[str]], Any]


class Interception:
    """Its methods run in this order, from within the program's call of its `@hydra.main` function."""

    def __init__(self, request: Request, launcher: Any, origins: Mapping[str, str]) -> None:
        self._request, self._launcher, self._origins = request, launcher, origins
        self._select_ours = f"hydra/launcher=orchestrate_{request.backend}"
        self.has_happened = False

    def on_main(self, proceed: Callable[..., None], arguments: dict[str, Any]) -> None:
        self.has_happened = True
        is_built_in = not (self._request.app or self._request.script)
        hydra_hooks.read_config_files_once({"site": "hydra.launcher"} if is_built_in else None)
        hydra_hooks.replace_launcher_configs(_REPLACED, schema.of(self._request.backend))
        overrides = arguments["args"].overrides
        if self._request.only_shows and any(key_of(override).startswith("hydra.launcher.") for override in overrides):
            overrides.insert(0, self._select_ours)
        with hydra_hooks.launching_with(self._launcher, self._on_multirun):
            proceed(**arguments)

    def _on_multirun(self, compose: Compose, given: list[str], proceed: Compose) -> Any:
        request = self._request
        ours = [] if request.app else [f"hydra.job.name={quoted(request.run_name())}"]
        with exit_on_refusal(os_errors=False):
            if request.app or request.hydra_flags.keys() & {"config-name", "config-path"}:
                ours += self._where_config_has_no_say(compose, given)
            elif request.script:  # It has no config to look at, and conf/ needs neither of these.
                ours += [self._select_ours, lineage.default_folder(self._request.run_name())]
            try:
                return proceed([*ours, *given])
            except explain.CONFIG_ERRORS as error:
                if self._launcher.was_set_up:  # The config is sound, so this is the sweeper's error.
                    raise
                raise explain.refusal(error, given, lambda others: compose([*ours, *others]), self._origins) from None

    def _where_config_has_no_say(self, compose: Compose, given: list[str]) -> list[str]:
        """Return overrides that select our launcher and our run folder, unless the program's config has its own."""
        others = [override for override in given if not key_of(override).startswith("hydra.launcher")]
        for ours in ([], [self._select_ours]):  # A config may set launcher keys without selecting a launcher.
            try:
                hydra: Any = OmegaConf.to_container(compose([*ours, *others]).hydra, resolve=False)
            except explain.CONFIG_ERRORS:
                continue
            if not any(word in hydra["launcher"].get("_target_", "") for word in ("orchestrate", "submitit")):
                ours = [self._select_ours]
            if hydra["sweep"]["dir"] == _HYDRAS_SWEEP_DIR:
                ours.append(lineage.default_folder(self._request.run_name()))
            return ours
        return [self._select_ours]  # Composing will fail again, and that error is explained.
