"""A folder's past belongs to one config."""

import shutil

import hydra
import pytest
from harness import ROOT

PROGRAM = "import hydra\nhydra.main('conf', 'config', None)(lambda cfg: cfg.optimizer.lr)()"


def configure(project, lr=1, more=""):
    project.write("conf/config.yaml", f"optimizer: {{lr: {lr}}}\nseed: 0\n{more}\nhydra: {{sweep: {{dir: fixed}}}}")
    return ["-l", "--app", project.write("app.py", PROGRAM)]


def test_an_edited_config_is_refused_with_the_keys_that_differ(project):
    launch = configure(project)
    project.run(*launch)
    configure(project, lr=2, more="new: true")
    for more in ([], ["--dry-run"]):
        said = project.refused(*launch, *more)
        assert "optimizer.lr: 1 there, 2 here" in said
        assert "new: not set there" in said
        assert "seed" not in said
    assert "lr: 1" in (project.path / "fixed/0/.hydra/config.yaml").read_text()
    removal = "~new" if hydra.__version__.startswith("1.3") else "~new=true"  # Hydra 1.4 refuses it in a multirun.
    project.run(*launch, "optimizer.lr=1", removal, "hydra.launcher.max_restarts=1")
    assert project.jobs()[0]["attempts"] == 2


def test_a_scripts_arguments_and_environment_are_part_of_its_job(project):
    launch = ["-l", "--script", project.write("train.py", ""), "hydra.sweep.dir=fixed"]
    project.run(*launch, "--", "--lr=1")
    assert "the script's arguments" in project.refused(*launch, "--", "--lr=2")
    assert "env_set.LR" in project.refused(*launch, "+hydra.job.env_set.LR=2", "--", "--lr=1")


def test_a_run_of_format_1_is_compared_too(project):
    shutil.copytree(ROOT / "tests/fixtures/run-format-1", project.path / "old")
    assert "n: 0 there, 5 here" in project.refused(
        "-l", "--app", project.copy("recorded.py"), "+n=5", "hydra.sweep.dir=old"
    )


@pytest.mark.slow
def test_a_named_launch_gets_a_folder_of_its_own_where_the_config_fixes_one(project):
    launch = configure(project)
    project.write("a.txt", "optimizer.lr=2")
    project.write("b.txt", "optimizer.lr=3")
    project.run(*launch, "-c", "a.txt")
    for second in (["-c", "b.txt"], ["--name=b", "optimizer.lr=3"], ["-c", "a.txt", "optimizer.lr=3"]):
        assert "another config" in project.refused(*launch, *second, "hydra.sweep.dir=fixed")
        assert "another run holds fixed" in project.run(*launch, *second).err
        (job,) = project.jobs()
        assert job["result"] == 3
        assert job["dir"].startswith(str(project.path / "outputs"))
    assert [(job["result"], job["attempts"]) for job in project.jobs("fixed")] == [(2, 1)]
