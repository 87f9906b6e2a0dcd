"""A job is looked for on its own cluster, among its own user's jobs, and has the tasks that Slurm was asked for."""

import os
import shutil
import subprocess

import pytest
from harness import slurm, wait_for

pytestmark = pytest.mark.cluster
HELD = "+hydra.launcher.additional_parameters.hold=true"


def with_commands(project, **scripts):
    for name, script in scripts.items():
        text = f'#!/bin/sh\n{script}\nexec {shutil.which(name)} "$@"\n'
        (project.path / project.write(f"bin/{name}", text)).chmod(0o755)
    return {"PATH": f"{project.path}/bin:{os.environ['PATH']}"}


@pytest.mark.parametrize("packs", [[], ["hydra.launcher.pack=2"]], ids=["unpacked", "packed"])
def test_a_job_on_a_named_cluster_is_not_taken_for_the_one_with_its_id_here(project, packs):
    """The real cluster is reached only by its name. Without that, a command finds that every job has failed."""
    strangers = 'case "$*" in *--clusters=lab*) ;; *) echo "$*" | sed "s/.*=//; s/$/|FAILED|None/"; exit;; esac'
    home = with_commands(project, squeue=strangers, sacct=strangers, scancel=strangers)
    app = project.app("pass")
    project.run("-g", "--app", app, "--detach", HELD, *packs, env=home | {"SBATCH_CLUSTERS": "lab"})
    assert "JobHeld" in project.run("status", "--json", env=home).out
    project.run("cancel", env=home)
    wait_for(lambda: not slurm("squeue", "-h"), "the job to be cancelled")
    assert "Name one cluster" in project.refused("-g", "--app", app, env={"SBATCH_CLUSTERS": "lab,other"})


def test_the_end_of_another_users_job_with_the_same_id_proves_nothing(project):
    project.run("-g", "--app", project.app("pass"), "--detach", HELD)
    subprocess.run(["scancel", "--me"], check=True)
    forgotten = with_commands(project, squeue='echo "$*" >>asked; exit')
    wait_for(lambda: "1 cancelled" in project.run("list", env=forgotten).out, "the accounting to have the end")
    assert all(f"--user={os.getuid()}" in line for line in (project.path / "asked").read_text().splitlines())
    for record in project.path.glob("outputs/*/*/.orchestrate/submissions/*.json"):
        record.write_text(record.read_text().replace(f'"user": {os.getuid()}', '"user": 1'))
    assert "1 unknown" in project.run("list", env=forgotten).out


def test_without_tasks_per_node_another_option_gives_the_ranks(project):
    app = project.app("return os.environ['WORLD_SIZE']", name="ranks.py")
    keys = ["hydra.launcher.tasks_per_node=null", "+hydra.launcher.additional_parameters.ntasks=3"]
    project.run("-g", "--app", app, *keys)
    assert project.jobs()[0]["result"] == "3"
    (script,) = project.path.glob("outputs/*/*/.submitit/*/*.sh")
    assert "ntasks-per-node" not in script.read_text()
    assert "cannot be divided evenly" in project.refused("-g", "--app", app, "--nodes=2", *keys)
