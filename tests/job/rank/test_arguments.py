"""What a rank's program is given: its variables, its flags, its log file and the files that its arguments name."""

import os
import re

import pytest

pytestmark = pytest.mark.slow


def test_a_script_gets_every_value_of_env_set_and_no_secret_is_written(project):
    secret = os.urandom(8).hex()
    script = (
        "import os\nassert os.environ['TOKEN'] == os.environ['INDIRECT'] == os.environ['MY']\nprint(os.environ['URL'])"
    )
    values = {"URL": "http://devenv:8080", "TOKEN": "${oc.env:MY}", "INDIRECT": "${login.token}"}
    keys = ["+login.token=${oc.env:MY}", *(f"+hydra.job.env_set.{name}={value}" for name, value in values.items())]
    launch = ["-l", "--script", project.write("train.py", script), *keys]
    assert project.run(*launch, env={"MY": secret}).out == "[rank 0] http://devenv:8080\n"
    assert [file for file in project.path.rglob("*") if file.is_file() and secret.encode() in file.read_bytes()] == []
    assert "'MY' not found" in project.refused(*launch)


def test_a_pythonpath_in_env_set_is_searched(project):
    project.write("lib/mine.py", "print('found')")
    script = project.write("train.py", "import mine")
    assert "found" in project.run("-l", "--script", script, "+hydra.job.env_set.PYTHONPATH=lib").out


def test_each_rank_writes_a_log_whose_name_holds_the_rank_in_any_way(project):
    top = (
        "import logging, omegaconf\nomegaconf.OmegaConf.register_new_resolver('me', lambda: ME)\nME = os.getenv('RANK')"
    )
    keys = [
        "+who=${number}",
        "+number=${oc.env:LOCAL_RANK,0}",
        "+by_key=k${who}",
        "+by_resolver=r${me:}",
        "+same=frank",
    ]
    name = "hydra.job_logging.handlers.file.filename='${hydra.runtime.output_dir}/${${case}}.log'"
    app = project.app("logging.warning(f'from {rank}')", top)
    project.run("-l", "-n2", "--app", app, *keys, name, "+case=by_key,by_resolver,same")
    logs = {path.name: sorted(re.findall(r"from (\d)", path.read_text())) for path in project.path.glob("**/*.log")}
    logs.pop("queue.log")
    assert logs == {"k0.log": ["0"], "k1.log": ["1"], "r0.log": ["0"], "r1.log": ["1"], "frank.log": ["0", "1"]}


def test_a_hydra_program_takes_its_own_flags_after_two_dashes(project):
    top = """
        import argparse
        parser = argparse.ArgumentParser(allow_abbrev=False)
        parser.add_argument("--device"), parser.add_argument("--fast", action="store_true")
        flags, sys.argv[1:] = parser.parse_known_args()
    """
    app = project.app("return [flags.device, flags.fast, cfg.lr]", top)
    project.run("-l", "--app", app, "+lr=1,2", "--", "--device", "a b=c", "--fast")
    assert [job["result"] for job in project.jobs()] == [["a b=c", True, 1], ["a b=c", True, 2]]


@pytest.mark.parametrize("folder", ["lib", "elsewhere"])
def test_a_module_of_the_project_is_imported_although_we_have_loaded_its_namesake(project, folder):
    project.write("lib/queue.py", "")
    text = f"import sys\nsys.path.insert(0, '{folder}')\nimport queue\nprint(queue.__file__)"
    script = project.write("train.py", text)
    assert project.run("-l", "--script", script).out == f"[rank 0] {project.python(script).out}"


def test_a_module_outside_the_project_that_is_shadowed_too_late_is_named(project, tmp_path):
    (tmp_path / "lib").mkdir()
    (tmp_path / "lib/json.py").touch()
    script = project.write("train.py", "import sys\nsys.path.insert(0, '../lib')\nimport json")
    assert "lib/json.py on its path" in project.run("-l", "--script", script).err


def test_the_launcher_runs_no_module_of_the_programs_in_place_of_pythons(project):
    for name in ("csv", "shlex", "hmac", "statistics"):
        project.write(f"{name}.py", "raise SystemExit('imported by mistake')")
    project.start("-l", "--app", project.app("pass")).ends()
