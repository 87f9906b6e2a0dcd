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
    args = ["--app", project.app(body, "import torch"), "+lr=1,2", "--job=1", "-n4", "hydra.sweep.dir=real"]
    done = debug(project, *args, keys=b"p cfg.lr, os.environ['WORLD_SIZE'], pid == os.getpid()\nc\n", code=0)
    assert "(2, '1', True)" in done.out
    assert "went on" in done.out
    assert not (project.path / "real").exists()


def test_an_exception_opens_a_post_mortem(project):
    script = project.write("script.py", "import sys\ndef f(x):\n    return 1 / 0\nf(sys.argv[1])")
    done = debug(project, "--script", script, "+a=7", "--", "${a}", keys=b"p x\nq\n", code=1)
    assert "ZeroDivisionError" in done.err
    assert "(Pdb) '7'" in done.out
