"""Every use of Hydra's internals. tests/test_hooks.py fails when one of them moves."""

import contextlib
import importlib
import inspect
from collections.abc import Callable, Iterator
from types import FrameType
from typing import Any

from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra._internal.hydra import Hydra
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton


def intercept_main(handler: Callable[[Callable[..., None], dict[str, Any]], None]) -> None:
    """Call `handler(proceed, arguments)` when a `@hydra.main` function is called.

    That is the one moment at which a program has done all its set-up and none of its work.
    """
    module: Any = importlib.import_module("hydra.main")
    proceed = module._run_hydra
    module._run_hydra = lambda **arguments: handler(proceed, arguments)


def intercept_multirun(handler: Callable[[Any, str | None, list[str], Callable[[list[str]], Any]], Any]) -> None:
    """Call `handler(config_loader, config_name, overrides, proceed)` before a sweep's config is composed."""
    original = Hydra.multirun

    def multirun(self: Hydra, config_name: str | None, task_function: Any, overrides: list[str], **_: Any) -> Any:
        return handler(
            self.config_loader, config_name, overrides, lambda new: original(self, config_name, task_function, new)
        )

    Hydra.multirun = multirun  # type: ignore[assignment]


def use_launcher(make: Callable[[], Any]) -> None:
    """Hydra resolves `hydra.launcher` to build a launcher, and fails if that refers to a swept key."""

    def instantiate_launcher(_: Plugins, hydra_context: Any, task_function: Any, config: Any) -> Any:
        launcher = make()
        launcher.setup(hydra_context=hydra_context, task_function=task_function, config=config)
        return launcher

    Plugins.instantiate_launcher = instantiate_launcher  # type: ignore[method-assign, assignment]


def callers_of_main() -> list[FrameType] | None:
    """The frames above the running `@hydra.main` function; None if Hydra was started in another way."""
    frames = []
    frame = inspect.currentframe()
    while frame:
        frames.append(frame)
        frame = frame.f_back
    for depth, frame in enumerate(frames):
        if (frame.f_globals.get("__name__"), frame.f_code.co_name) == ("hydra.main", "decorated_main"):
            return frames[depth + 1 :]
    return None


def is_basic_sweeper(target: str) -> bool:
    return target == f"{BasicSweeper.__module__}.{BasicSweeper.__name__}"


def expand(overrides: list[Override]) -> list[list[str]]:
    """The points of a sweep, just as the basic sweeper will hand them to the launcher."""
    return BasicSweeper.split_arguments(overrides, None)[0]


def skip_sweeper_check() -> None:
    """The basic sweeper composes each point only to check it, which the plan has done. Skip that once."""
    original = BasicSweeper.sweep

    def sweep(self: BasicSweeper, arguments: list[str]) -> Any:
        BasicSweeper.sweep = original  # type: ignore[method-assign]
        self.validate_batch_is_legal = lambda batch: None  # type: ignore[method-assign]
        return original(self, arguments)

    BasicSweeper.sweep = sweep  # type: ignore[method-assign]


def restore_state(state: dict[str, Any], with_resolvers: bool) -> None:
    """`Singleton.set_state` without its scan for plugins, which costs each rank a tenth of a second."""
    from omegaconf.basecontainer import BaseContainer

    Singleton._instances.update(state["instances"])
    for name, resolver in state["omegaconf_resolvers"].items():
        if with_resolvers or name not in BaseContainer._resolvers:
            BaseContainer._resolvers[name] = resolver


@contextlib.contextmanager
def current_config(config: Any) -> Iterator[None]:
    """Let `${hydra:...}` resolve against this config."""
    from hydra.core.hydra_config import HydraConfig
    from omegaconf import OmegaConf

    holder = HydraConfig.instance()
    before, parent = holder.cfg, config.hydra._get_parent()
    holder.set_config(config)
    try:
        yield
    finally:
        holder.cfg = before
        config.hydra._set_parent(parent)
        OmegaConf.set_readonly(config.hydra, False)
