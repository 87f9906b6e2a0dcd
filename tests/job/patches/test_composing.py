"""Our quicker ways give just what Hydra and OmegaConf give."""

import copy
import dataclasses
import enum
import random

import pytest
from hydra import initialize_config_dir
from hydra.core.global_hydra import GlobalHydra
from hydra.errors import HydraException
from hydra.types import RunMode
from omegaconf import Node, OmegaConf

from orchestrate.launch.hydra import hydra_hooks, omegaconf_hooks

FILES = {
    "config": "defaults: [db: a, {ui: '${db}'}, _self_]\nx: 1\nl: [1, 2]\nr: ${db.port}\nm: ???\nn: null",
    "db/a": "port: 1\nopt: {a: 1}",
    "db/b": "defaults: [a]\nport: 2",
    "ui/a": "colour: red",
    "ui/b": "# @package _global_\nshade: ${x}",
    "more/c": "# @package _global_\ndefaults: [override /db: b]\nextra: [{k: 1}]",
    "more/d": "# @package _global_\nhydra: {job: {env_copy: '${oc.select:copied,[]}'}}",
    "more/e": "# @package _global_\nhydra: {job: {config: {override_dirname: {exclude_keys: [x], kv_sep: '${x}'}}}}",
    "elsewhere/db/far": "port: 9",
}
OVERRIDES = ["db=a", "db=b", "db=c", "ui=b", "~ui", "+more=c", "+db@second=b", "db={port:7}", "x=2", "x=[1]", "x=${r}"]
OVERRIDES += ["l.0=5", "l=[]", "~l", "~x=1", "m=3", "n={a:1}", "+y=1", "++y=2", "+x=3", "z=1", "db.port=8", "db=far"]
OVERRIDES += ["+db.opt={b:2}", "~db.opt.a", "hydra.job.name=other", "hydra.searchpath=[FOLDER/elsewhere]"]
OVERRIDES += ["x=1,2", "x=(", "+copied=[HOME]", "+db.opt.c=${x}"]


def everything(node, parent=None):
    """A node's values, types, flags and caches. Each child must name its own parent."""
    if not isinstance(node, Node):
        return node
    state = dict(vars(node), _flags_cache=None)
    assert state.pop("_parent") is parent
    if isinstance(content := state.get("_content"), dict):
        state["_content"] = [(key, everything(child, node)) for key, child in content.items()]
    elif isinstance(content, list):
        state["_content"] = [everything(child, node) for child in content]
    else:
        state["_content"] = everything(content, node)
    return type(node), state


def outcome(compose, *arguments):
    try:
        return everything(compose(*arguments))
    except HydraException as error:
        return type(error), str(error)


def sweeps(rng):
    """Yield lists of overrides that share their choices of groups, as a sweep's do, in any order."""
    for groups in ([], ["db=b"], ["ui=b", "+more=c"], ["~ui", "+db@second=b"], ["+more=d"], ["+more=e"]):
        for _ in range(10):
            overrides = [*groups, *rng.sample(OVERRIDES, rng.randint(0, 3))]
            yield rng.sample(overrides, len(overrides))
    yield ["+more=d", "+copied=[HOME]"]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "seed",
    [pytest.param(0, marks=pytest.mark.slow), *(pytest.param(seed, marks=pytest.mark.long) for seed in range(1, 30))],
)
def test_generated_overrides_compose_as_under_hydra_alone(tmp_path, seed):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / f"{name}.yaml").write_text(text)
    with initialize_config_dir(str(tmp_path), version_base=None):
        loader = GlobalHydra.instance().config_loader()
        master = loader.load_configuration("config", ["hydra.job.name=given"], RunMode.MULTIRUN)
        composer = hydra_hooks.SweepComposer(loader, master)
        composed = []
        for overrides in sweeps(random.Random(seed)):
            overrides = [override.replace("FOLDER", str(tmp_path)) for override in overrides]
            with omegaconf_hooks.faster():
                ours = outcome(composer, overrides)
            assert ours == outcome(loader.load_sweep_config, master, overrides), overrides
            composed.append(isinstance(ours[1], dict))
    assert 20 < sum(composed) < len(composed)


@dataclasses.dataclass
class Typed:
    either: int | str = 1
    kind: enum.Enum | None = None
    items: dict[str, list[float]] = dataclasses.field(default_factory=lambda: {"a": [1.0]})


def test_a_clone_is_a_deep_copy_and_shares_nothing_that_changes():
    config = OmegaConf.create({"typed": Typed, "list": [{"a": "${typed.either}"}], "none": None})
    OmegaConf.get_cache(config)["now"]["%Y"] = "2000"
    expected = everything(copy.deepcopy(config))
    twin = omegaconf_hooks.clone(config)
    assert everything(twin) == expected
    twin.typed.either = "text"
    twin.typed["items"].a[0] = 2
    OmegaConf.get_cache(twin)["now"]["%Y"] = "2001"
    OmegaConf.set_readonly(twin.list, True)
    assert twin.list[0].a == "text"
    assert everything(config) == expected


def test_a_sweep_is_composed_once_for_each_choice_of_groups(project):
    project.write(
        "app.py",
        """
        import hydra
        from hydra._internal.config_loader_impl import ConfigLoaderImpl

        original = ConfigLoaderImpl.load_sweep_config
        ConfigLoaderImpl.load_sweep_config = lambda *arguments: print("composing") or original(*arguments)
        hydra.main(version_base=None)(lambda cfg: None)()
        """,
    )
    project.write("conf/db/a.yaml", "")
    project.write("conf/db/b.yaml", "")
    done = project.run("-l", "--dry-run", "--app", "app.py", "-cd", "conf", "+db=a,b", "+n=1,2,3")
    assert done.out.count("composing") == 2
    assert "6 job(s)" in done.out
