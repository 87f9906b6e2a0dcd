"""`--into` and `--from`."""

import hashlib
import random
import re
from pathlib import Path

import pytest
from harness import wait_for

import orchestrate

BODY = """
    folder = hydra.core.hydra_config.HydraConfig.get().runtime.output_dir
    with open("started", "a") as file:
        print(cfg.lr, cfg.seed, file=file)
    with open(f"{folder}/count", "a") as file:
        file.write("x")
    while cfg.seed == 9 and not os.path.exists("go"):
        time.sleep(0.05)
    assert cfg.lr < 5 or os.path.exists("go")
    return {**omegaconf.OmegaConf.to_container(cfg), "count": len(open(f"{folder}/count").read()), "ranks": ranks}
"""


@pytest.fixture
def app(project):
    project.write("conf/config.yaml", "defaults: [{net: a}, _self_]\nlr: 0.1\nseed: 0\ndecay: 1\nepochs: 2")
    project.write("conf/net/a.yaml", "width: 1\ndepth: 1")
    project.write("conf/net/b.yaml", "width: 2\ndepth: 1")
    path = project.path / project.app(BODY, "import omegaconf\nranks = int(os.environ.get('WORLD_SIZE', 0))")
    path.write_text(path.read_text().replace("hydra.main(", "hydra.main('conf', 'config', "))
    return ["-l", "--app", path.name]


def started(project):
    return sorted((project.path / "started").read_text().splitlines())


def edit(project, name, old, new):
    (project.path / name).write_text((project.path / name).read_text().replace(old, new))


def checksums(folder):
    return {p: hashlib.md5(p.read_bytes()).digest() for p in Path(folder).rglob("*") if p.is_file()}


def test_into_skips_resumes_and_adds_whatever_the_order_and_spelling(project, app):
    project.run(*app, "--name=r", "lr=0.1,7", "epochs=3", code=1)
    project.write("go", "")
    edit(project, "app.py", "0.05", "0.06")
    said = project.run("-l", "--into", "r", "epochs=3", "seed=0", "lr=0.2,7,1e-1,0.2").err
    assert [(job["result"]["lr"], job["result"]["count"]) for job in project.jobs()] == [(0.1, 1), (7, 2), (0.2, 1)]
    assert all(
        text in said for text in ("job 0 skipped", "job 1 resumed", "job 2 added", "changed since job 0 (app.py)")
    )
    assert "job 0 skipped" in project.run(*app, "--name=r", "--into", "r", "epochs=3").err
    assert len(started(project)) == 4
    assert "earlier jobs have epochs=3" in project.run("-l", "--into", "r", "--dry-run", "lr=0.3").err
    assert len(project.jobs()) == 3


def test_several_at_once_into_a_live_run_never_run_a_point_twice(project, app):
    project.run(*app, "--name=r", "--detach", "seed=9")
    rng = random.Random(0)
    sweeps = [rng.sample(range(1, 7), 3) for _ in range(3)]
    launches = [project.start("-l", "--into", "r", f"seed=9,{a},{b},{c}") for a, b, c in sweeps]
    assert all(re.search(r"jobs? 0.* skipped, as live", launch.ends().err) for launch in launches)
    project.write("go", "")
    project.run("wait")
    assert started(project) == [f"0.1 {seed}" for seed in sorted({9}.union(*sweeps))]
    assert sorted(f"0.1 {job['result']['seed']}" for job in project.jobs()) == started(project)


def test_a_new_point_never_takes_over_another_jobs_folder(project, app):
    project.run(*app, "--name=r", "hydra.sweep.subdir=${seed}")
    assert "would take over the files" in project.refused("-l", "--into", "r", "lr=0.2")
    project.run("-l", "--into", "r", "seed=4")
    assert [Path(job["dir"]).name for job in project.jobs()] == ["0", "4"]


def test_from_has_the_parents_config_though_the_files_have_changed(project, app):
    project.run(*app, "-n2", "hydra.sweep.dir=fixed", "seed=3", "+extra='a,b'")
    before = checksums(project.path / "fixed")
    (parent,) = project.jobs()
    edit(project, "conf/config.yaml", "decay: 1\nepochs: 2", "decay: 5\nepochs: 6")
    edit(project, "conf/net/a.yaml", "depth: 1", "depth: 8")
    said = project.run("-l", "--from", "fixed/0", "epochs=6", "extra=c").err
    (child,) = project.jobs()
    assert child["result"] | {"count": 2} == parent["result"] | {"epochs": 6, "extra": "c", "count": 2}
    assert child["parent"] == parent["dir"]
    assert "earlier values: net.depth, decay" in said

    project.run("-l", "-n1", "--from", "fixed/0", "--continue", "net=a,b")
    found = [(job["result"]["net"], job["result"]["count"]) for job in project.jobs()]
    assert found == [({"width": 1, "depth": 1}, 3), ({"width": 2, "depth": 1}, 3)]
    assert "use --into" in project.refused("-l", "--from", "fixed/0", "hydra.sweep.dir=fixed")
    assert checksums(project.path / "fixed") == before

    said = project.run("diff", "fixed/0", child["dir"]).out
    assert "epochs: 2 -> 6" in said
    assert "conf/net/a.yaml" in said
    assert "decay" not in said.partition("code:")[0]


@pytest.mark.slow
def test_a_script_is_grown_and_continued_from_python(project, monkeypatch):
    script = """
        import os, sys
        os.chdir(sys.argv[2])
        if not os.path.exists("last"):
            os.symlink(os.path.abspath("weights"), "last")
        open("last", "a").write(sys.argv[1])
    """
    project.run("-l", "--script", project.write("s.py", script), "+x=1", "--", "${x}", "${job_dir}")
    monkeypatch.chdir(project.path)
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    run = orchestrate.launch(["+x=1,2"], into=orchestrate.Run()).wait()
    orchestrate.launch(["x=1"], from_job=run.jobs[1], continue_=True, into=run).wait()
    assert [(job.dir / "weights").read_text() for job in run.jobs] == ["1", "2", "21"]
    assert run.jobs[2].parent == run.jobs[1].dir
    assert run.jobs[0].diff(run.jobs[1])["config"] == {"x": (1, 2)}


def test_what_cannot_be_derived_is_refused(project, app):
    project.run(*app, "--name=r", "--detach", "seed=9")
    wait_for((project.path / "started").exists)
    assert "is live" in project.refused("-l", "--from", project.jobs()[0]["dir"], "--continue")
    assert "not a job's folder" in project.refused("-l", "--from", "conf")
    assert "goes with --from" in project.refused("-l", "--continue")
    assert "Did you mean 'seed'" in project.refused("-l", "--into", "r", "sede=1")
    project.run("cancel")
    project.run("wait", code=1)
    assert "--from JOB_DIR" in project.refused("resume", "lr=1")


@pytest.mark.slow
@pytest.mark.long
def test_the_built_in_task_continues_with_the_new_learning_rate(project):
    import torch

    project.run("-l", "-n1", "task.epochs=2", "data.workers=0", "hydra.sweep.dir=a")
    project.run("-l", "--from", "a/0", "--continue", "task.epochs=3", "optimizer.lr=0,0.003")
    last = [max(Path(job["dir"]).glob("checkpoints/step-*")) for job in (*project.jobs("a"), *project.jobs())]
    parent, frozen, moved = (next(iter(torch.load(path)["parts"]["model"].values())) for path in last)
    assert parent.equal(frozen)
    assert not parent.equal(moved)


def test_jobs_that_differ_only_through_an_edit_are_not_averaged_as_seeds(project, app):
    project.run(*app, "--name=r", "net=a,b", "seed=0", "+data=${oc.env:DATA,x}")
    edit(project, "conf/net/a.yaml", "depth: 1", "depth: 8")
    said = project.run("-l", "--into", "r", "net=a,b", "seed=0,1", "+data=${oc.env:DATA,x}").err
    assert [group["jobs"] for group in project.status("--group")["groups"]] == [[0], [1, 4], [2, 3]]
    assert "reads DATA from the environment" in said
    assert "net.depth=8" in said
    assert "net.width" not in said
    assert [row["net.depth"] for row in orchestrate.Run(project.status()["dir"]).table()] == [1, 1, 8, 8, 1]


@pytest.mark.long
def test_a_hydra_programs_own_flags_are_inherited_and_tell_jobs_apart(project):
    top = "flag = sys.argv.pop(1)"
    project.run("-l", "--app", project.app("return flag", top), "hydra.sweep.dir=r", "+n=0", "--", "--a")
    assert "job 0 skipped" in project.run("-l", "--into", "r", "+n=0,1").err
    project.run("-l", "--into", "r", "--from", "r/0", "--", "--b")
    project.run("-l", "--into", "r", "+n=0", "--", "--b")
    assert [job["result"] for job in project.jobs("r")] == ["--a", "--a", "--b", "--b"]


@pytest.mark.slow
def test_another_file_of_the_same_name_and_another_parent_make_other_jobs(project):
    for version in ("v1", "v2"):
        project.write(f"{version}/train.py", f"print('{version}')")
    project.run("-l", "--script", "v1/train.py", "hydra.sweep.dir=r")
    assert 'v1/train.py" there' in project.refused("-l", "--script", "v2/train.py", "hydra.sweep.dir=r")
    assert "[job 1 rank 0] v2" in project.run("-l", "--into", "r", "--script", "v2/train.py").out
    assert "job 0 skipped" in project.run("-l", "--into", "r", "--script", project.path / "v2/../v1/train.py").err
    for parent, fate in (("r/0", "job 2 added"), ("r/2", "job 3 added"), ("r/0", "job 2 skipped")):
        assert fate in project.run("-l", "--into", "r", "--from", parent).err
    assert "is within the job" in project.refused("-l", "--from", "r/0", "--continue", "hydra.sweep.dir=r/0/more")


def test_a_link_that_leads_to_another_script_now_is_another_program(project):
    project.write("v1/train.py", "print('one')")
    project.write("v2/train.py", "print('two')")
    (link := project.path / "current").symlink_to("v1")
    project.run("-l", "--script", "current/train.py", "hydra.sweep.dir=run")
    link.unlink()
    link.symlink_to("v2")
    assert "two" in project.run("-l", "--into", "run", "--script", "current/train.py").out
    assert "job 0 skipped" in project.run("-l", "--into", "run", "--script", "v1/train.py").err


@pytest.mark.parametrize("is_old_record", [False, True])
def test_options_with_equal_files_are_other_jobs_where_the_config_reads_their_names(project, app, is_old_record):
    project.write("conf/net/b.yaml", "width: 1\ndepth: 1")
    edit(project, "conf/config.yaml", "epochs: 2", "epochs: 2\nkind: ${hydra:runtime.choices.net}")
    project.run(*app, "net=a", "hydra.sweep.dir=run")
    if is_old_record:
        edit(project, "run/.orchestrate/jobs/0.identity", '"choices"', '"unknown"')
    project.write("conf/extra/empty.yaml", "# @package _global_")
    edit(project, "conf/config.yaml", "{net: a}", "{net: a}, {extra: empty}")
    said = project.run("-l", "--into", "run", "net=a,b", "--dry-run").err
    assert "job 0 skipped" in said
    assert "job 1 would be added" in said


def test_children_that_differ_only_in_their_parents_are_not_averaged_together(project, app):
    project.run(*app, "lr=1,2", "hydra.sweep.dir=run")
    project.run("-l", "--from=run/0", "--from=run/1", "lr=3", "seed=0,1", "hydra.sweep.dir=children")
    assert [group["jobs"] for group in project.status("children", "--group")["groups"]] == [[0, 1], [2, 3]]


def test_repeat_runs_every_point_again_as_it_was_configured(project, app):
    project.run(*app, "--name=grid", "lr=1,2", "+tag=x")
    project.run("-l", "--into=grid", "lr=3", "net=b")
    edit(project, "conf/config.yaml", "decay: 1", "decay: 7")
    planned = project.run("-l", "--into=grid", "--repeat", "seed=0,3", "--dry-run")
    assert "jobs 0-2 skipped" in planned.err
    assert "jobs 3-5 would be added" in planned.err
    project.run("-l", "--into=grid", "--repeat", "seed=0,3")
    results = [job["result"] for job in project.jobs()]
    assert results[3:] == [result | {"seed": 3} for result in results[:3]]
    assert project.run("-l", "--into=grid", "--repeat=seed=3", "--dry-run", "--json").out.count('"jobs": []') == 1
    assert "Give it --into RUN" in project.refused(*app, "--repeat", "seed=3")


@pytest.mark.long
def test_repeat_keeps_each_jobs_parent(project, app):
    project.run(*app, "--name=first", "lr=1,2")
    project.run(*app, "--name=second", "--each=first", "decay=${parent:lr}", "+source=${parent_dir}")
    project.run("-l", "--into=second", "--repeat", "seed=0,4")
    jobs = project.jobs("second")
    assert [job["result"] for job in jobs[2:]] == [job["result"] | {"seed": 4} for job in jobs[:2]]
    assert [job["parent"] for job in jobs] == [job["dir"] for job in project.jobs("first")] * 2


@pytest.mark.long
def test_jobs_that_take_after_a_resumed_one_get_the_variables_that_made_it_work(project):
    app = project.app("return os.environ['SIZE']")
    project.run("-l", "--app", app, "--name=grid", "+seed=0", code=1)
    project.run("resume", "hydra.job.env_set.SIZE=8")
    project.run("-l", "--into=grid", "--repeat", "seed=0,1")
    assert [job["result"] for job in project.jobs()] == ["8", "8"]
    project.run("-l", "--from=grid/0", "+seed=2", "+hydra.job.env_set.SIZE=9")
    assert project.jobs()[0]["result"] == "9"
