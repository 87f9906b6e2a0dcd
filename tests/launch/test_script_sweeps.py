import pytest

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("overrides", "arguments", "unused"),
    [
        (["+lr=1,2"], ["--lr", "1"], ["lr"]),
        (["+lr=1,2", "+lr_decay=3"], ["${lr_decay}", r"\${lr}"], ["lr"]),
        (["+a.lr=1,2", "+b=${a.lr}", "+c=1"], ["--lr=${oc.select:b,0}"], ["c"]),
        (["+n=1,2", "hydra.launcher.tasks_per_node=${n}", "+s=0", "+hydra.job.env_set.S=${s}"], [], []),
    ],
)
def test_a_key_that_never_reaches_the_script_is_named(project, overrides, arguments, unused):
    said = project.run("-l", "--dry-run", "--script", project.write("s.py", ""), *overrides, "--", *arguments).err
    assert [line.split()[5].rstrip(".") for line in said.splitlines() if "never gets" in line] == unused
    assert said.count("share the working directory") == 1


def test_each_job_has_its_folder_and_a_dry_run_shows_its_arguments(project):
    script = project.write("s.py", "import sys\nopen(sys.argv[1], 'w').write(sys.argv[2])")
    launch = ["-l", "--script", script, "+lr=1,2", "hydra.sweep.dir=run"]
    arguments = ["--", "${job_dir}/out", "lr ${lr}"]
    assert f"{project.path}/run/1/out 'lr 2'" in project.run(*launch, "--dry-run", *arguments).out
    assert "warning" not in project.run(*launch, *arguments).err
    assert [(project.path / f"run/{n}/out").read_text() for n in range(2)] == ["lr 1", "lr 2"]


def test_an_argument_that_names_a_file_gets_the_snapshots(project):
    script = """
        import os, sys, time
        while not os.path.exists("go"):
            time.sleep(0.05)
        print(*(open(argument.split("=")[-1].lstrip("@")).read() for argument in sys.argv[1:-1]))
        open(sys.argv[-1], "w").write("new")
    """
    names = ["config/tiny.py", "config/a.yaml", "args.txt", "b.json", "results.json"]
    for name in names:
        project.write(name, "old")
    arguments = [names[0], "--config=./${file}", f"@{names[2]}", project.path / names[3], names[4]]
    project.run("-l", "--detach", "--script", project.write("s.py", script), f"+file={names[1]}", "--", *arguments)
    for name in [*names, "go"]:
        project.write(name, "edited")
    done = project.run("logs", "-f")
    assert done.out == "[rank 0] old old old old\n"
    assert (project.path / "results.json").read_text() == "new"


@pytest.mark.long
def test_ranks_that_never_meet_get_a_warning(project):
    body = "if cfg.meets:\n    dist.init_process_group('gloo', f'file://{os.getcwd()}/f', rank=rank, world_size=2)"
    said = project.run("-l", "-n2", "--app", project.app(body, "import torch.distributed as dist"), "+meets=0,1").err
    assert "warning: job 0: no rank has joined a process group" in said
    assert [len(job["warnings"]) for job in project.jobs()] == [1, 0]


@pytest.mark.parametrize(
    "line",
    [
        "raise ValueError('the product (1) does not match the world size (2).')",
        "world_size = 2\nassert 5 % world_size == 0",
    ],
)
def test_a_refused_world_size_points_to_the_flag(project, line):
    assert "Change -n" in project.run("-l", "-n2", "--app", project.app(line), code=1).err
