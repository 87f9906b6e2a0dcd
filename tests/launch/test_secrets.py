"""No secret is written, sent or printed where it need not be. Each made-up one begins with MADE_UP_KEY."""

import stat
import subprocess

import pytest
from laptop import laptop_in

from orchestrate.launch import named_files
from orchestrate.studies.parents import Parent
from orchestrate.util.errors import Refused

APP = """
    import hydra
    @hydra.main(version_base=None, config_path="conf", config_name="config")
    def main(cfg):
        return cfg.lr
    main()
"""


def holding(folder, text):
    return sorted(path.name for path in folder.rglob("*") if path.is_file() and text.encode() in path.read_bytes())


def git(project, *words):
    subprocess.run(["git", "-c", "user.name=t", "-c", "user.email=t@example.com", *words], cwd=project.path, check=True)


def write_secrets(project, version):
    closed = ["kaggle.json", "conf/tracked.yaml", ".private/keys.yaml"]
    for name in [*closed, "secrets.yaml", "local_settings.py", "keys.sh", ".env", "vault/a.yaml", "clone/token.yaml"]:
        project.write(name, f"k='MADE_UP_KEY_{version}'")
    for name in closed:
        (project.path / name).chmod(0o600)
    (project.path / "vault").chmod(0o700)


def write_project(project):
    project.write(".gitignore", "secrets.yaml\nlocal_settings.py\nkeys.sh\nconf/local/\noutputs\n")
    project.write("conf/config.yaml", "defaults: [_self_, {optional local: default}]\nlr: 1")
    project.write("conf/local/default.yaml", "# @package _global_\nlr: 7")
    project.write("conf/local/other.yaml", "k: MADE_UP_KEY_unused")
    project.write("conf/deleted.yaml", "k: MADE_UP_KEY_deleted")
    for name in ("conf/tracked.yaml", ".private/keys.yaml", "clone/a.py", "app.py"):
        project.write(name, APP + "    # It may read secrets.yaml." if name == "app.py" else "")
    git(project, "init", "-q")
    git(project, "add", "-A")
    git(project, "commit", "-qm", "first")
    git(project, "rm", "-rq", "--cached", "clone")
    git(project, "init", "-q", "clone")
    project.write("clone/.gitignore", "token.yaml")
    (project.path / "conf/deleted.yaml").unlink()
    write_secrets(project, 1)


def test_no_snapshot_and_no_diff_has_a_secret_and_a_stage_has_the_ignored_config_that_it_composes(project):
    write_project(project)
    project.run("-l", "--app", "app.py", "--name=first")
    write_secrets(project, "two")
    project.write("conf/local/default.yaml", "# @package _global_\nlr: 8")
    project.run("-l", "--from", "first/0", "--same-code", "--name=same")
    project.run("-l", "--app", "app.py", "--name=second")
    assert [project.jobs(run)[0]["result"] for run in ("first", "same", "second")] == [7, 7, 8]
    assert holding(project.path / "outputs", "MADE_UP_KEY") == []
    differences = project.run("diff", "first/0", "second/0").out
    assert "secrets.yaml" in differences
    assert "MADE_UP_KEY" not in differences


@pytest.mark.long
def test_a_host_gets_the_ignored_config_that_is_composed_and_no_secret(tmp_path):
    with laptop_in(tmp_path) as laptop:
        write_project(laptop)
        assert "not sent: secrets.yaml" in laptop.launch("--app", "app.py").err
        assert laptop.jobs()[0]["result"] == 7
        assert holding(laptop.there, "MADE_UP_KEY") == []
        laptop.launch("--app", "app.py", "+key=kaggle.json")
        assert stat.S_IMODE((laptop.there / "kaggle.json").stat().st_mode) == 0o600


def test_a_run_whose_config_is_private_is_private(project):
    write_project(project)
    (project.path / "conf/local/default.yaml").chmod(0o600)
    assert "only you can read" in project.run("-l", "--app", "app.py", "hydra.sweep.dir=run").err
    assert stat.S_IMODE((project.path / "run").stat().st_mode) == 0o700


@pytest.mark.parametrize("key", ["hydra.job.env_copy=[TOKEN]", "hydra.launcher.setup=['export K=${oc.env:TOKEN}']"])
@pytest.mark.long
def test_a_run_whose_files_hold_values_from_the_environment_is_private(project, key):
    project.run(
        "-l", "--script", project.write("t.py", ""), key, "hydra.sweep.dir=run", env={"TOKEN": "MADE_UP_KEY_token"}
    )
    assert stat.S_IMODE((project.path / "run").stat().st_mode) == 0o700


@pytest.mark.long
def test_the_snapshot_of_a_closed_project_is_closed_in_an_open_place(project, tmp_path):
    project.path.chmod(0o700)
    project.run("-l", "--script", project.write("train.py", ""), f"hydra.sweep.dir={tmp_path}/run")
    (copy,) = tmp_path.glob("run/.orchestrate/launches/0/kept/code/0-*")
    assert stat.S_IMODE(copy.stat().st_mode) == 0o700


def test_a_value_that_the_parent_took_from_the_environment_is_written_nowhere(project):
    project.write(
        "t.py", "import os, sys\nassert sys.argv[1] == os.environ['TOKEN'] == os.environ.get('K', sys.argv[1])"
    )
    launch = ["-l", "--script", "t.py"]
    env = {"TOKEN": "MADE_UP_KEY_token"}
    project.run(*launch, "hydra.sweep.dir=a", "+token=${oc.env:TOKEN}", "--", "${token}", env=env)
    inherits = ["+token=${parent:token}", "+hydra.job.env_set.K=${parent:token}"]
    project.run(*launch, "hydra.sweep.dir=b", "--each=a", *inherits, "--", "${parent:token}", env=env)
    assert holding(project.path, "MADE_UP_KEY_") == []


@pytest.mark.parametrize(
    ("value", "written"),
    [
        ("${oc.env:TOKEN}", "${oc.env:TOKEN}"),
        ("https://${user}:${secret}@host", "https://me:${oc.env:TOKEN}@host"),
        ({"deep": ["${secret}", 3]}, {"deep": ["${oc.env:TOKEN}", 3]}),
        ("${oc.env:UNSET,${user}}", "${oc.env:UNSET,'me'}"),
        ("${oc.env:UNSET,null}", "${oc.env:UNSET,null}"),
        ("${oc.decode:${oc.env:NUMBER}}", "${oc.decode:${oc.env:NUMBER}}"),
        ("${user}", "me"),
        ("${oc.decode:${number}}", None),
    ],
)
def test_a_parents_value_keeps_its_references_to_the_environment(monkeypatch, value, written):
    monkeypatch.setenv("TOKEN", "MADE_UP_KEY_token")
    monkeypatch.setenv("NUMBER", "7")
    config = {"key": value, "user": "me", "secret": "${oc.env:TOKEN}", "number": "${oc.env:NUMBER}"}
    if written is None:
        with pytest.raises(Refused, match="may be a secret"):
            Parent("/parent", config, "/").value("key")
    else:
        assert Parent("/parent", config, "/").value("key") == written


@pytest.mark.parametrize(
    ("defaults", "words", "expected"),
    [
        ("[{optional local: default}]", [], {"local/default", "db/mine"}),
        ("[{override /site@hydra: '${oc.env:USER}'}]", [], {"site/a", "site/b"}),
        ("[private, {site: [a]}]", [], {"private", "site/a"}),
        ("[{site: null}]", ["+site=b,c", "lr=private"], {"site/b"}),
        ("[]", ["--config-name=private"], {"private"}),
    ],
)
def test_the_configs_that_a_launch_composes_are_known_without_composing(tmp_path, defaults, words, expected):
    texts = dict.fromkeys(["local/other", "db/mine", "site/a", "site/b", "private"], "")
    texts |= {"local/default": "defaults: [{/db: mine}]", "config": f"defaults: {defaults}"}
    paths = {tmp_path / f"{name}.yaml": name for name in texts}
    for path, name in paths.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(texts[name])
    primary = tmp_path / "config.yaml"
    assert {paths[path] for path in named_files.composed(paths.keys() - {primary}, [primary], words)} == expected
