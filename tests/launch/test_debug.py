import subprocess

import pytest


def debug(project, *args, keys, code):
    with project.start("--debug", *args, stdin=subprocess.PIPE) as launch:
        launch.stdin.write(keys)
        launch.stdin.close()
        return launch.ends(code)


@pytest.mark.slow
def test_breakpoint_works_in_a_chosen_job_with_one_rank_and_no_workers(project):
    body = """
        torch.distributed.init_process_group("gloo")
        (pid,) = torch.utils.data.DataLoader([0], num_workers=2, collate_fn=lambda _: os.getpid())
        breakpoint()
        print("went on")
    """
    args = ["--app", project.app(body, "import torch"), "+lr=1,2", "--job=1", "hydra.sweep.dir=real"]
    done = debug(project, *args, keys=b"p cfg.lr, os.environ['WORLD_SIZE'], pid == os.getpid()\nc\n", code=0)
    assert "(2, '1', True)" in done.out
    assert "went on" in done.out
    assert not (project.path / "real").exists()


def test_an_exception_opens_a_post_mortem(project):
    script = project.write("script.py", "import sys\ndef f(x):\n    return 1 / 0\nf(sys.argv[1])")
    done = debug(project, "--script", script, "+a=7", "--", "${a}", keys=b"p x\nq\n", code=1)
    assert "ZeroDivisionError" in done.err
    assert "(Pdb) '7'" in done.out


def test_on_several_ranks_the_post_mortem_opens_in_the_one_that_raised(project):
    script = project.write(
        "script.py",
        """
        import os, sys, time
        def divide(x):
            return 1 / (os.environ["RANK"] != "2")
        divide(sys.argv[1] + os.environ["RANK"])
        time.sleep(100)
        """,
    )
    args = ["-n3", "--script", script, "+a=5,7", "--job=1", "hydra.sweep.dir=real", "hydra.launcher.max_restarts=2"]
    done = debug(project, *args, "--", "${a}", keys=b"p x, os.environ['WORLD_SIZE']\n", code=1)
    assert "(Pdb) ('72', '3')" in done.out
    (job,) = project.jobs()
    assert job["failure"]["rank"] == 2
    assert "ZeroDivisionError" in job["failure"]["message"]
    assert job["attempts"] == 1
    assert not (project.path / "real").exists()


@pytest.mark.long
def test_when_all_ranks_raise_there_is_one_post_mortem(project):
    app = project.app("raise KeyError(rank)")
    done = debug(project, "-n2", "--app", app, keys=b"p 'rank', rank\nc\np 'again'\n", code=1)
    assert done.err.count("attached to rank") == 1
    assert f"('rank', {project.jobs()[0]['failure']['rank']})" in done.out


@pytest.mark.long
@pytest.mark.parametrize(("way", "opens"), [("raise", True), ("crash", False)])
def test_a_rank_that_only_loses_its_peer_gets_no_post_mortem(project, way, opens):
    done = debug(project, "-n3", "--script", project.copy("paused.py"), "--", way, keys=b"p secret\n", code=1)
    assert ("(Pdb) 42" in done.out) == opens
    assert done.err.count("attached to rank") == opens
    assert project.jobs()[0]["failure"]["rank"] == 2
