"""The two Hydra programs that the command brings along: conf/, and an empty one for `--script`."""

import inspect
import warnings
from typing import Any

import hydra
from omegaconf import DictConfig, OmegaConf

from orchestrate.util import system


def run_task(cfg: DictConfig) -> Any:
    """Calls `task._target_`. A parameter named like a key of `task` gets its value; the first other one, `cfg`."""
    # Hydra 1.4 warns of each `_target_` that no whitelist names, but to run any is what conf/ is for.
    warnings.filterwarnings("ignore", r"(?s).*_execution_whitelist_")
    function = hydra.utils.get_method(cfg.task._target_)
    parameters = inspect.signature(function).parameters.values()
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    keys: Any = OmegaConf.to_container(cfg.task)
    arguments = {name: cfg.task[name] for name in names if name in keys}
    return function(cfg, **arguments) if names and names[0] not in keys else function(**arguments)


def run_built_in() -> None:
    package = system.installed_package()
    conf = next(
        path for path in (package / "conf", package.parent / "conf") if path.is_dir()
    )  # A wheel's, or a checkout's.
    hydra.main(str(conf), "config", **_no_version_warning())(run_task)()


def run_empty() -> None:
    hydra.main(None, **_no_version_warning())(run_task)()


def _no_version_warning() -> dict[str, Any]:
    """Hydra 1.3 warns without `version_base`, and 1.4 with it."""
    return {"version_base": None} if hydra.__version__.startswith("1.3") else {}
