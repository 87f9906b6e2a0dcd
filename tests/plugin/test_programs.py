import json

import hydra
import pytest
from harness import COLD, log_of, stand_in_gpus

pytestmark = pytest.mark.slow
PLUGIN = ["-m", "hydra/launcher=orchestrate_local"]
EVERYTHING = """
    import enum, logging, os, sys
    from dataclasses import dataclass
    import hydra, submitit
    from hydra.core.config_store import ConfigStore
    from hydra.core.hydra_config import HydraConfig
    from hydra.experimental.callback import Callback
    from omegaconf import OmegaConf

    class Mode(enum.Enum):
        FAST = 1

    @dataclass
    class Schema:
        mode: Mode = Mode.FAST
        doubled: int = "${double:21}"
        guarded: str = "${guarded:}"

    class Counter(Callback):
        def on_job_start(self, config, **_):
            with open(os.path.join(config.hydra.runtime.cwd, "calls"), "a") as file:
                file.write("start ")
        def on_job_end(self, config, job_return, **_):
            with open(os.path.join(config.hydra.runtime.cwd, "calls"), "a") as file:
                file.write("end")

    ConfigStore.instance().store("schema", Schema)
    OmegaConf.register_new_resolver("double", lambda x: 2 * x)
    AT_IMPORT = os.environ.get("EARLY")

    @hydra.main(config_path="conf", config_name="config", version_base=None)
    def main(cfg):
        job, export = submitit.JobEnvironment(), submitit.helpers.TorchDistributedEnvironment().export()
        logging.getLogger("app").info("logged by %d", job.global_rank)
        assert isinstance(OmegaConf.to_object(cfg), Schema) and cfg.mode is Mode.FAST
        assert hydra.compose("schema").doubled == 42
        seen = [cfg.doubled, cfg.guarded, SET_UP, AT_IMPORT, os.getcwd() == HydraConfig.get().runtime.output_dir]
        print(job.global_rank, job.num_tasks, export.rank, os.environ["CUDA_VISIBLE_DEVICES"], *seen)

    if __name__ == "__main__":
        SET_UP = sys.argv.pop(1) if sys.argv[1] == "extra" else "extra"
        OmegaConf.register_new_resolver("guarded", lambda: "yes")
        main()
        print("after main")
"""
CONFIG = """
    defaults:
      - schema
      - override hydra/job_logging: colorlog
      - _self_
    hydra:
      job: {chdir: true, env_set: {EARLY: early}}
      callbacks: {count: {_target_: __main__.Counter}}
"""


@pytest.mark.parametrize("way", ["plugin", "plugin -m", "app", "app module"])
def test_a_programs_set_up_is_in_effect_in_every_rank(project, way):
    project.write("package/__init__.py", "")
    project.write("package/__main__.py", EVERYTHING)
    project.write("package/conf/config.yaml", CONFIG)
    ranks = "hydra.launcher.tasks_per_node=2"
    env = {"CUDA_VISIBLE_DEVICES": "6,3"}
    start = [COLD] if way in ("plugin", "app module") else []
    if way.startswith("plugin"):
        program = ["-m", "package"] if "-m" in way else ["package/__main__.py"]
        done = project.python(*program, "extra", *PLUGIN, *start, ranks, env=env)
    else:
        done = project.run(
            "-l", "--app", "package" if "module" in way else "package/__main__.py", *start, ranks, env=env
        )
    for rank, gpu in enumerate("63"):
        assert f"[rank {rank}] {rank} 2 {rank} {gpu} 42 yes extra early True\n" in done.out
        assert f"logged by {rank}" in done.out
    assert done.out.count("after main") == 1
    assert "\x1b[" in done.out
    assert (project.path / "calls").read_text() == "start end"
    (log,) = (project.path / project.jobs()[0]["dir"]).glob("*.log")
    assert log.read_text().count("logged by") == 2


@pytest.mark.skipif(hydra.__version__ >= "1.4", reason="Hydra 1.4 has dropped the older bases")
@pytest.mark.parametrize(
    ("base", "changes_directory"), [("version_base='1.1'", True), ("version_base='1.3'", False), ("", True)]
)
def test_any_version_base_and_no_main_guard(project, base, changes_directory):
    program = f"import os, hydra\n@hydra.main(config_path=None, {base})\ndef main(cfg):\n    return os.getcwd()\nmain()"
    project.python(project.write("app.py", program), *PLUGIN)
    (job,) = project.jobs()
    assert job["result"] == (job["dir"] if changes_directory else str(project.path))


@pytest.mark.parametrize(
    "config",
    [
        "defaults:\n  - override hydra/launcher: submitit_slurm\nhydra:\n  launcher: {tasks_per_node: 3, partition: x}",
        "defaults:\n  - override hydra/launcher: mine",
        "hydra:\n  launcher: {tasks_per_node: 3}",
    ],
    ids=["stock", "built on stock", "keys alone"],
)
def test_a_config_that_selects_the_stock_launcher_is_taken_over_with_its_keys(project, config):
    project.write("conf/config.yaml", config)
    project.write("conf/hydra/launcher/mine.yaml", "defaults:\n  - submitit_local\ntasks_per_node: 3")
    program = "import os, hydra\nhydra.main('conf', 'config', None)(lambda cfg: print(os.environ['WORLD_SIZE']))()"
    done = project.run("-l", "--app", project.write("app.py", program))
    assert sorted(done.out.splitlines()) == [f"[rank {rank}] 3" for rank in range(3)]


@pytest.mark.long
def test_hydras_own_flags(project):
    app = project.app("pass")
    assert project.run("--app", app, "+a=1", "--cfg", "job").out == "a: 1\n"
    assert "powered by Hydra" in project.run("--app", app, "--help").out
    assert "orchestrate_local" in project.run("--info", "defaults").out
    assert "partition: big" in project.run("-g", "-p", "big", "--cfg", "hydra").out
    assert "tasks_per_node: 3" in project.run("--app", app, "-n3", "--cfg", "hydra").out


def test_a_users_own_configs_are_added_and_globbed(project):
    project.write("mine/model/tiny.yaml", "_target_: torch.nn.Identity")
    project.write("mine/task/echo.yaml", "_target_: tasks.echo\nword: hi")
    project.write("tasks.py", "def echo(cfg, word):\n    return [cfg.model._target_[-3:], word]")
    project.run("-l", "-cd", "mine", "task=echo", "model=glob([t*,m*])", "-n1", COLD)
    assert sorted(job["result"] for job in project.jobs()) == [["ity", "hi"], ["mlp", "hi"]]


def test_a_script_gets_its_arguments_as_text_and_swept(project):
    script = project.write("script.py", "import json, os, sys\nprint(json.dumps([__name__, *sys.argv[1:]]))")
    project.run("-l", "--script", script, "+lr=1,2", "--", "--lr=${lr}", "a b", "$(x)", r"\${HOME}", "007", "-l")
    assert [json.loads(log_of(job, "rank0.out")) for job in project.jobs()] == [
        ["__main__", f"--lr={lr}", "a b", "$(x)", "${HOME}", "007", "-l"] for lr in (1, 2)
    ]
    assert "+key=value" in project.refused("-l", "--script", script, "--", "${missing}")
    unset = project.refused("-l", "--script", script, "--", "${oc.env:NOT_SET_ANYWHERE}")
    assert "NOT_SET_ANYWHERE" in unset
    assert "+key=value" not in unset


def test_a_script_that_sets_variables_before_importing_torch_is_obeyed(project):
    script = "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nimport torch\nprint(torch.get_num_threads())"
    assert project.run("-l", "--script", project.write("script.py", script)).out == "[rank 0] 1\n"


@pytest.mark.long
def test_a_script_that_spawns_its_own_ranks_is_one_task_with_several_gpus(project):
    script = """
        import os, torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo", rank=rank, world_size=2)
            dist.all_reduce(total := torch.ones(1))
            print(f"{int(total)} {os.environ['CUDA_VISIBLE_DEVICES']}\\n", end="")
            dist.barrier()
            dist.destroy_process_group()
        if __name__ == "__main__":
            torch.multiprocessing.spawn(work, nprocs=2)
    """
    done = project.run(
        "-l", "--script", project.write("s.py", script), "hydra.launcher.gpus_per_node=2", env=stand_in_gpus(2)
    )
    assert done.out.count("2 0,1") == 2
