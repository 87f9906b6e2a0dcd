"""Every use of Hydra's internals. tests/job/patches/test_internals.py fails when one of them moves."""

import contextlib
import copy
import dataclasses
import functools
import importlib
import inspect
import pickle
import pkgutil
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from pathlib import Path
from types import FrameType
from typing import Any

from hydra._internal import config_loader_impl as impl
from hydra._internal.core_plugins import basic_sweeper
from hydra._internal.hydra import Hydra
from hydra.core.config_store import ConfigNode, ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.core.override_parser.types import Override
from hydra.core.plugins import Plugins
from hydra.core.singleton import Singleton
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import OmegaConf
from omegaconf.basecontainer import BaseContainer
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from orchestrate.launch.hydra import omegaconf_hooks
from orchestrate.util import configs, patching
from orchestrate.util.errors import Refused, exit_on_refusal
from orchestrate.util.patching import patched

_MOST_KEPT = 256  # A sweep remembers the configs of so many choices of groups.


def intercept_main(handler: Callable[[Callable[..., None], dict[str, Any]], None]) -> None:
    """Call `handler(proceed, arguments)` when a `@hydra.main` function is called.

    That is the one moment at which a program has done all its set-up and none of its work.
    """
    module: Any = importlib.import_module("hydra.main")
    proceed = module._run_hydra
    module._run_hydra = lambda **arguments: handler(proceed, arguments)


@contextlib.contextmanager
def launching_with(launcher: Any, handler: Callable[..., Any]) -> Iterator[None]:
    """Give the sweeper this launcher, and call `handler(compose, overrides, proceed)` before anything is composed.

    A `launcher` that has a `sweep` method takes the place of the sweeper.

    To build a launcher itself Hydra would resolve `hydra.launcher`, which fails if that refers to a swept key.
    """
    original = Hydra.multirun

    def multirun(self: Hydra, config_name: str | None, task_function: Any, overrides: list[str], **_: Any) -> Any:
        def compose(others: list[str]) -> Any:
            return self.config_loader.load_configuration(config_name, others, RunMode.MULTIRUN)

        return handler(compose, overrides, lambda final: original(self, config_name, task_function, final))

    def instantiate(_: Plugins, hydra_context: Any, task_function: Any, config: Any) -> Any:
        launcher.setup(hydra_context=hydra_context, task_function=task_function, config=config)
        return launcher

    with (
        patched(Hydra, "get_mode", lambda *_, **__: None),  # Hydra would compose once more, to no end.
        patched(Hydra, "multirun", multirun),
        patched(Plugins, "instantiate_sweeper" if hasattr(launcher, "sweep") else "instantiate_launcher", instantiate),
        omegaconf_hooks.faster(),
    ):
        yield


def import_core_plugins() -> None:
    """Every job needs them. Hydra's own scan would import the user's plugins too."""
    sources = [f"core_plugins.{kind}_config_source" for kind in ("file", "importlib_resources", "structured")]
    for name in (*sources, "core_plugins.basic_launcher", "logging_config"):
        with contextlib.suppress(ImportError):  # The import only saves each rank the time.
            importlib.import_module(f"hydra._internal.{name}")


def read_config_files_once(packages: Mapping[str, str] | None = None) -> None:
    """Parsing YAML is half the cost of composing. Also, a sweeper's later batches then ignore later edits.

    `packages` gives some groups a default package: Hydra misses a `# @package` line behind a comment or `---`.
    """

    def cached(load: Callable[..., Any]) -> Callable[..., Any]:
        loaded: dict[tuple[str, ...], bytes] = {}

        def load_config(source: Any, config_path: str) -> Any:
            if (key := (source.provider, source.path, config_path)) not in loaded:
                result = _load_or_refuse(load, source, config_path)
                if packages and not result.header["package"]:
                    result.header["package"] = packages.get(config_path.rpartition("/")[0])
                loaded[key] = pickle.dumps(result)
            return pickle.loads(loaded[key])

        return load_config

    def install() -> None:
        Plugins.instance()  # The plugin scan defines the classes of the sources anew, so it must come first.
        registry = pkgutil.resolve_name("hydra._internal.sources_registry:SourcesRegistry").instance()
        pkgutil.resolve_name("hydra.plugins.config_source:ConfigSource._get_header_dict")
        for kind in [registry.resolve(scheme) for scheme in ("file", "pkg")]:
            if kind.load_config.__module__ != __name__:
                kind.load_config = cached(kind.load_config)

    patching.attempt("reading each config file once, with its `# @package` line wherever that stands", install)


def _load_or_refuse(load: Callable[..., Any], source: Any, config_path: str) -> Any:
    """Hydra misses a `# @package` line behind a byte-order mark, and names no file that it cannot read."""
    path = Path(source.path, config_path.removesuffix(".yaml") + ".yaml")
    with exit_on_refusal(os_errors=False):
        try:
            result = load(source, config_path)
        except UnicodeDecodeError:
            raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
        except (YAMLError, OmegaConfBaseException) as error:
            raise Refused(f"{path} is not a valid config: {' '.join(str(error).split())[:400]}") from None
    if source.scheme() == "file":
        result.header.update(source._get_header_dict(path.read_text(encoding="utf-8-sig")))
    return result


class SweepComposer:
    """Hydra composes each choice of groups once. A job's config is a copy of that, with its values applied."""

    def __init__(self, loader: Any, master: Any) -> None:
        self._loader = loader
        self._master = master
        self._parse = functools.cache(OverridesParser.create().parse_override)
        self._with_groups = functools.lru_cache(_MOST_KEPT)(lambda *groups: self._in_full(list(groups)))
        is_found = patching.attempt("the faster composing of sweeps", self._find_internals, "configs")
        self._is_faster = is_found and omegaconf_hooks.can_be_faster()

    def _find_internals(self) -> None:
        self._apply = self._loader._apply_overrides_to_config
        self._sort = pkgutil.resolve_name("hydra._internal.defaults_list:Overrides")
        hydra = self._master.hydra
        self._repository = self._loader._parse_overrides_and_create_caching_repo(
            hydra.job.config_name, OmegaConf.to_container(hydra.overrides.hydra)
        )[1]
        self._repository.group_exists = functools.cache(self._repository.group_exists)

    def __call__(self, overrides: list[str]) -> Any:
        if self._is_faster:
            # After an error here, Hydra composes the job by itself, and says what is wrong.
            with contextlib.suppress(HydraException, OmegaConfBaseException):
                parsed = list(map(self._parse, overrides))
                if not any(each.is_hydra_override() for each in parsed):
                    return self._from_groups(parsed)
        return self._in_full(overrides)

    def _in_full(self, overrides: list[str]) -> Any:
        return self._loader.load_sweep_config(self._master, overrides)

    def _from_groups(self, overrides: list[Override]) -> Any:
        lines = [str(each.input_line) for each in overrides]
        values = self._sort(repo=self._repository, overrides_list=overrides).config_overrides
        groups = [str(each.input_line) for each in overrides if each not in values]
        config = omegaconf_hooks.clone(self._with_groups(*groups))
        hydra = config.hydra
        if "${" in str(omegaconf_hooks.raw(hydra.job, "env_copy")):  # Hydra has acted on it, without the values.
            return self._in_full(lines)
        self._apply(values, config)
        typed = hydra.overrides.task
        del typed[len(typed) - len(groups) :]
        typed.extend(lines)
        if name_folder := getattr(impl, "get_overrides_dirname", None):  # In Hydra 1.4 a resolver does this.
            hydra.job.override_dirname = name_folder(overrides, **hydra.job.config.override_dirname)
        OmegaConf.copy_cache(self._master, config)  # All jobs have the same `${now:...}`.
        return config


def replace_launcher_configs(names: Sequence[str], node: type) -> None:
    """The launchers share one config, which takes a while to build. Hydra copies it for each use."""
    Plugins.instance()  # The plugin scan registers the stock launchers, so it must come first.
    store = ConfigStore.instance()
    files = [f"{name}.yaml" for name in names]
    launchers = store.repo["hydra"]["launcher"]
    launchers.pop(files[0], None)  # Hydra 1.4 would warn of a collision.
    store.store(names[0], node, group="hydra/launcher", provider="orchestrate")
    launchers.update({file: dataclasses.replace(launchers[files[0]], name=file) for file in files})


def callers_of_main() -> list[FrameType] | None:
    """Return the frames above the running `@hydra.main` function, or None if Hydra was started in another way."""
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
    return target == f"{basic_sweeper.__name__}.BasicSweeper"


def expand(overrides: list[Override]) -> list[list[str]]:
    """Return the points of a sweep, just as the basic sweeper will hand them to the launcher."""
    return basic_sweeper.BasicSweeper.split_arguments(overrides, None)[0]


def skip_sweeper_check() -> None:
    """The basic sweeper composes each point only to check it, which the plan has done. Skip that once."""
    kind = basic_sweeper.BasicSweeper  # Hydra's scan for plugins defines the class anew, so it is looked up late.
    original = kind.sweep

    def sweep(self: Any, arguments: list[str]) -> Any:
        kind.sweep = original  # type: ignore[method-assign]
        self.validate_batch_is_legal = lambda batch: None
        return original(self, arguments)

    kind.sweep = sweep  # type: ignore[method-assign]


class _LazyNode(ConfigNode):
    """An entry of the ConfigStore. Few tasks compose, and unpickling them all takes each rank 40 ms."""

    def __init__(self, entry: ConfigNode, dumps: Callable[[Any], bytes]) -> None:
        vars(self).update(vars(entry))
        vars(self).pop("node", None)
        self._pickled = dumps(entry.node)

    @functools.cached_property
    def node(self) -> Any:  # type: ignore[override]
        return pickle.loads(self._pickled)


def capture_state(dumps: Callable[[Any], bytes], with_resolvers: bool) -> dict[str, Any]:
    """Return what `Singleton.get_state` gives, to be pickled at once."""

    def lazily(group: dict[str, Any]) -> dict[str, Any]:
        return {k: lazily(v) if isinstance(v, dict) else _LazyNode(v, dumps) for k, v in group.items()}

    instances = {kind: each for kind, each in Singleton._instances.items() if kind not in (Plugins, HydraConfig)}
    instances[ConfigStore] = store = copy.copy(ConfigStore.instance())  # type: ignore[assignment]
    store.repo = lazily(store.repo)
    return {"instances": instances, "resolvers": BaseContainer._resolvers if with_resolvers else {}}


def restore_state(state: dict[str, Any]) -> None:
    """Do what `Singleton.set_state` does, without its scan for plugins, which costs each rank a tenth of a second."""
    Singleton._instances.update(state["instances"])
    BaseContainer._resolvers.update(state["resolvers"])


@contextlib.contextmanager
def more_resolvers(resolvers: Mapping[str, Any]) -> Iterator[None]:
    """Register these only for a while, as the program may want the same names."""
    with patched(BaseContainer, "_resolvers", dict(BaseContainer._resolvers)):
        for name, resolver in resolvers.items():
            configs.add_resolver(name, resolver)
        yield


@contextlib.contextmanager
def only_standard_resolvers(hydras: Collection[str] = ("hydra", "now", "python_version")) -> Iterator[None]:
    """Take the program's own resolvers away for a while, so that a value which needs one cannot be resolved."""
    kept = {name: each for name, each in BaseContainer._resolvers.items() if name in hydras or name.startswith("oc.")}
    with patched(BaseContainer, "_resolvers", kept):
        yield


def split_off_hydra(config: Any) -> Any:
    """Remove the `hydra` node from a job's config, and return it as a JobReturn holds it."""
    hydra_config = OmegaConf.create({"hydra": copy.deepcopy(config.hydra)})
    hydra_config.hydra._set_parent(copy.deepcopy(config))
    del config["hydra"]
    return hydra_config


@contextlib.contextmanager
def current_config(config: Any) -> Iterator[None]:
    """Let `${hydra:...}` resolve against this config."""
    with patched(HydraConfig.instance(), "cfg", config):  # `set_config` would copy all of `hydra`.
        yield
