"""Chooses a launch's run folder from `hydra.sweep.dir`, and claims it."""

import os
import re
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf, read_write

from orchestrate.console.screen import Screen
from orchestrate.launch import claim, stage
from orchestrate.launch.compose import Study
from orchestrate.launch.hydra import hydra_hooks
from orchestrate.launch.request import LaunchRequest
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.locks import Lock
from orchestrate.util.configs import key_of, literal
from orchestrate.util.errors import Refused


class FolderChoice:
    def __init__(self, request: LaunchRequest, name: str, config: DictConfig, is_dry_run: bool, study: Study) -> None:
        self._request = request
        self._name = name
        self._config = config
        self._is_dry_run = is_dry_run
        self._study = study

    def path(self) -> Path:
        try:
            with hydra_hooks.current_config(self._config):
                return Path(os.path.abspath(str(self._config.hydra.sweep.dir)))
        except ValueError as error:
            raise Refused(
                f"hydra.sweep.dir: {str(error).splitlines()[0]}. It cannot depend on a swept setting."
            ) from None

    def is_ours(self) -> bool:
        """Return whether we may choose another: the user has named the run, and only a config has named its folder."""
        given: Any = OmegaConf.to_container(self._config.hydra.overrides.hydra)
        return bool(self._request.name or self._request.experiment) and "hydra.sweep.dir" not in map(key_of, given)

    def fall_back(self) -> None:
        self._set(f"outputs/{self._name}/{claim.TIMESTAMP}")

    def claim(self) -> tuple[RunFolder, Lock | None]:
        """Return the run with its lock, which a dry run does not take."""
        path = self.path()
        if self._request.into or self._request.stage.folder:
            run = RunFolder(path)
            lock = None if self._is_dry_run else claim.join(run)
        else:
            run, lock = self._claim_new(path)
        if run.path != path or self.is_ours():
            self._set(literal(run.path))
        return run, lock

    def require_usable(self, run: RunFolder) -> None:
        """What only a stage asks of its folder."""
        asked = self._request.stage
        if asked.folder and (reason := stage.why_not_due(run)):
            Screen().say(reason)
            raise SystemExit(1)
        if asked.awaited and (run.job_numbers() or str(run.path) in asked.awaited):
            raise claim.Taken(f"{run} holds a run, and a stage needs a new one. Use another hydra.sweep.dir.")

    def _claim_new(self, path: Path) -> tuple[RunFolder, Lock | None]:
        self._study.check_folder(path)
        raw: Any = OmegaConf.to_container(self._config.hydra.sweep)
        mode = str(self._config.hydra.sweep.mode) if "mode" in raw else None
        if mode is not None and not re.fullmatch(r"(0o?)?[0-7]{1,4}", mode):
            raise Refused(f"hydra.sweep.mode is {mode}. Give the folder's permissions in octal, as in 750.")
        is_timestamped = "${now:" in str(raw["dir"])
        if not is_timestamped:
            claim.require_free(RunFolder(path), self._name if self.is_ours() else None)
        if self._is_dry_run:
            return next(claim.candidates(path, is_timestamped)), None
        lock = claim.claim(path, self._name, is_timestamped, self._request.command)
        if mode:
            lock.run.path.chmod(int(mode, 8))
        return lock.run, lock

    def _set(self, value: str) -> None:
        with read_write(self._config.hydra):
            self._config.hydra.sweep.dir = value
