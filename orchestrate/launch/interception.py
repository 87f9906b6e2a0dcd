"""Puts our launcher in the place of whichever one a Hydra program's config selects."""

import os
import sys
from collections.abc import Callable, Mapping
from typing import Any

from omegaconf import OmegaConf

from orchestrate import backends
from orchestrate.job.rank.program import execute, prepare
from orchestrate.launch import apps, claim, explain, services
from orchestrate.launch.hydra import hydra_hooks, schema
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Program
from orchestrate.util import environment
from orchestrate.util.configs import key_of, quoted
from orchestrate.util.errors import Refused, exit_on_refusal

# A config that builds on any of these keeps its keys.
_REPLACED = ("submitit_local", "submitit_slurm", *(f"orchestrate_{name}" for name in backends.KINDS))
_HYDRAS_SWEEP_DIR = "multirun/${now:%Y-%m-%d}/${now:%H-%M-%S}"
Compose = Callable[[list[str]], Any]


def run_program(
    request: LaunchRequest,
    launcher: Any,
    program: Program,
    origins: Mapping[str, str],
    after_opening: Callable[[], None],
) -> RunFolder | None:
    """Run the program under Hydra, which is given this launcher. Return the run, if one was made."""
    hook = _Interception(request, launcher, origins)
    variables = dict(os.environ)

    def on_main(proceed: Callable[..., None], arguments: dict[str, Any]) -> None:
        environment.note_opening(variables)
        after_opening()
        # The program has made its imports. Those to come are ours, and a `csv.py` beside it is not meant for them.
        library = os.path.dirname(os.__file__)
        sys.path[:0] = [library, os.path.join(library, "lib-dynload")]
        hook.on_main(proceed, arguments)

    hydra_hooks.intercept_main(on_main)
    try:
        if request.target.is_app:
            prepare(program)
            execute(program)
        elif request.target.is_script:
            apps.run_empty()
        else:
            apps.run_built_in()
    except SystemExit as ended:
        own_parser_refused = ended.code == 2 and not hook.has_happened
        if not (own_parser_refused or (launcher.run and not ended.code)):
            raise
    if not hook.has_happened:
        raise Refused(
            f"{request.target.name} ended without calling a @hydra.main function. Use --script for other programs."
        )
    run: RunFolder | None = launcher.run
    return run


class _Interception:
    """The methods run in this order, from within the program's call of its `@hydra.main` function."""

    def __init__(self, request: LaunchRequest, launcher: Any, origins: Mapping[str, str]) -> None:
        self._request = request
        self._launcher = launcher
        self._origins = origins
        self._select_ours = f"hydra/launcher=orchestrate_{request.backend}"
        self.has_happened = False

    def on_main(self, proceed: Callable[..., None], arguments: dict[str, Any]) -> None:
        self.has_happened = True
        is_built_in = self._request.target.is_built_in
        hydra_hooks.read_config_files_once({"site": "hydra.launcher"} if is_built_in else None)
        hydra_hooks.replace_launcher_configs(_REPLACED, schema.of(self._request.backend))
        overrides = arguments["args"].overrides
        if self._request.only_shows and any(key_of(override).startswith("hydra.launcher.") for override in overrides):
            overrides.insert(0, self._select_ours)
        if self._request.only_shows:
            services.show_references()
        with hydra_hooks.launching_with(self._launcher, self._on_multirun):
            proceed(**arguments)

    def _on_multirun(self, compose: Compose, given: list[str], proceed: Compose) -> Any:
        request = self._request
        ours = [] if request.target.is_app else [f"hydra.job.name={quoted(request.run_name())}"]
        with exit_on_refusal(os_errors=False):
            if request.target.is_app or request.target.hydra_flags.keys() & {"config-name", "config-path"}:
                ours += self._where_config_has_no_say(compose, given)
            elif request.target.is_script:  # A script has no config of its own, and conf/ needs neither of these.
                ours += [self._select_ours, claim.default_folder(self._request.run_name())]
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
                ours.append(claim.default_folder(self._request.run_name()))
            return ours
        return [self._select_ours]  # Composing will fail again, and that error is explained.
