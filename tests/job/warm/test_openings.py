"""Whatever a program does before and between its imports, its ranks compute what they would under plain Python."""

import sys

import generated_openings
import pytest
from harness import log_of

pytestmark = pytest.mark.new_interpreters


def written_in(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def compare(project, program):
    for name, text in (generated_openings.BESIDE | {"main.py": program}).items():
        project.write(name, text)
    for name in ("plain", "ranks"):
        (project.path / name).mkdir()
    variables = [{"RANK": rank, "LOCAL_RANK": rank, "OMP_NUM_THREADS": "1"} for rank in "01"]
    plain = [project.spawn(sys.executable, "-u", "main.py", "plain", env=env) for env in variables]
    expected = [(each.ends().out, each.err) for each in plain]
    project.run("-l", "-n2", "--script", "main.py", "hydra.launcher.cpus_per_task=1", "--", "ranks")
    [job] = project.jobs()
    print(program, job["start"])
    assert [(log_of(job, f"rank{rank}.out"), log_of(job, f"rank{rank}.err")) for rank in range(2)] == expected
    assert written_in(project.path / "ranks") == written_in(project.path / "plain")
    return job["start"]


@pytest.mark.slow
def test_an_opening_of_every_harmless_kind_starts_warm(project):
    lines = [line for line in generated_openings.HARMLESS if "int(os.environ['RANK'])" not in line]
    program = generated_openings.HEAD + "\n".join([*lines, "import torch"]) + generated_openings.REPORT
    assert compare(project, program) == {"warm": True, "reason": None}


@pytest.mark.long
@pytest.mark.parametrize("line", generated_openings.TRAPS)
def test_each_opening_that_a_careless_warm_start_gets_wrong(project, line):
    compare(project, f"{generated_openings.HEAD}{line}\nimport torch{generated_openings.REPORT}")


@pytest.mark.long
@pytest.mark.parametrize("seed", range(60))
def test_generated_openings(project, seed):
    compare(project, generated_openings.generated(seed))


@pytest.mark.slow
def test_a_cold_start_is_mentioned_once_with_its_line(project):
    project.write("train.py", "import time\nprint('starting')\nimport torch")
    done = project.run("-l", "--script", "train.py", "+n=0,1")
    reason = "train.py:2 calls print before it imports torch"
    assert done.err.count(reason) == 1
    assert [job["start"] for job in project.jobs()] == [{"warm": False, "reason": reason}] * 2


@pytest.mark.slow
@pytest.mark.long
def test_a_hydra_program_that_sets_variables_around_its_import_of_torch_starts_warm(project):
    top = """
        os.environ["GROWN"] = os.environ.get("GROWN", "") + "x"
        os.environ["TORCH_SHOW_CPP_STACKTRACES"] = "0"
        import torch
        os.environ["OMP_NUM_THREADS"] = "7"
        os.environ["CXX"] = "my-compiler"
        import torch._inductor.config
    """
    body = "return [torch.get_num_threads(), os.environ['GROWN'], torch._inductor.config.cpp.cxx[-1]]"
    project.run("-l", "--app", project.app(body, top=top), "hydra.launcher.cpus_per_task=1")
    [job] = project.jobs()
    assert job["start"] == {"warm": True, "reason": None}
    assert job["result"] == [1, "x", "my-compiler"]
