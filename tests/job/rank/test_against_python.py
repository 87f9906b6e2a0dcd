"""Each program gives the same output, exit status and files as a rank as it does under plain Python."""

import itertools
import json
import os
import sys
from concurrent.futures import ThreadPoolExecutor

import plain_programs
import pytest
from harness import COLD, log_of, stand_in_gpus, wait_for

pytestmark = pytest.mark.new_interpreters
WAYS = {
    "script": (["--script", "all.py"], ["all.py"]),
    "module": (["--module", "all"], ["-m", "all"]),
    "exec": (["--exec", "./all.py"], ["all.py"]),
    "app": (["--app", "all.py"], ["all.py"]),
}


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def messages(stderr):
    """The lines of stderr without the frames of tracebacks, and without addresses."""
    return [line.partition(" 0x")[0] for line in stderr.splitlines() if not line.startswith(" ")]


def under_python(project, way, case):
    arguments = [f"+case={case}", "+root=plain"] if way == "app" else [case, "plain"]
    done = project.python("-u", *WAYS[way][1], *arguments, code=None)
    if case == "work_left_to_a_child":
        wait_for(lambda: files_in(project.path / "plain" / case).get("late.txt"))
    stderr = None if done.returncode else messages(done.err)  # A failure's traceback is the verdict's to show.
    return done.returncode, done.out, stderr, files_in(project.path / "plain" / case)


def as_a_rank(project, case, job):
    code = json.loads(log_of(job, "ranks/0.exit"))["code"]
    assert (job["state"] == "completed") == (code == 0), case
    stderr = None if code else messages(log_of(job, "rank0.err"))
    return code, log_of(job, "rank0.out"), stderr, files_in(project.path / "rank" / case)


def agrees(found, expected):
    """Python may end too late to finish an archive that was left open. A rank may finish it, but never the reverse."""
    files = dict(found[-1])
    for name, plain in expected[-1].items():
        if name.endswith((".gz", ".zip")) and name in files and files[name].startswith(plain):
            files[name] = plain
    return (*found[:-1], files) == expected


def compare(project, way, is_warm, seeds, part=slice(None)):
    bodies = dict(list(plain_programs.programs(seeds, has_torch=is_warm).items())[part])
    if way == "app":  # Hydra words a task's exception in its own way, here in a child, where no verdict shows it.
        bodies.pop("child_raises", None)
    if is_warm:  # Without its exit handlers torch prints errors, under plain Python too.
        bodies.pop("handlers_cleared", None)

    def write(first_import):
        text = plain_programs.as_one_file(bodies, first_import, way == "app")
        (project.path / "all.py").write_text(f"#!{sys.executable}\n{text}")
        os.chmod(project.path / "all.py", 0o755)

    write("")  # No program uses torch, and each would take seconds to import it.
    with ThreadPoolExecutor(3) as pool:
        expected = dict(zip(bodies, pool.map(lambda case: under_python(project, way, case), bodies), strict=True))
    write("import torch" if is_warm else "")
    keys = [f"+case={','.join(bodies)}", "+root=rank", "hydra.launcher.stall_report_s=4"]
    arguments = [] if way == "app" else ["--", "${case}", "${root}"]
    project.run("-l", *WAYS[way][0], *keys, *([] if is_warm else [COLD]), *arguments, env=stand_in_gpus(3), code=None)
    found = {case: as_a_rank(project, case, job) for case, job in project.cases().items()}
    assert found.keys() == expected.keys()
    differing = [case for case in found if not agrees(found[case], expected[case])]
    assert not differing, "\n".join(f"{case}: {found[case]} != {expected[case]}" for case in differing)


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_half_of_the_ordinary_programs_as_warm_scripts(project):
    compare(project, "script", True, range(6), slice(0, None, 2))


@pytest.mark.slow
@pytest.mark.parametrize(("way", "is_warm", "first"), [("app", True, 1), ("exec", False, 3), ("module", False, 5)])
@pytest.mark.long
def test_a_sixth_of_them_in_each_other_way(project, way, is_warm, first):
    compare(project, way, is_warm, range(6), slice(first, None, 6))


@pytest.mark.long
def test_nothing_of_ours_keeps_a_module_alive_that_holds_an_unclosed_file(project):
    compare(project, "script", False, [13, 27], slice(-2, None))


@pytest.mark.long
@pytest.mark.parametrize(
    ("way", "is_warm"), [*itertools.product(["script", "module", "app"], [True, False]), ("exec", False)]
)
def test_each_way_warm_and_cold(project, way, is_warm):
    compare(project, way, is_warm, range(35))


@pytest.mark.long
@pytest.mark.timeout(1200)
@pytest.mark.parametrize("way", ["script", "app"])
def test_many_generated_programs(project, way):
    compare(project, way, True, range(100, 400))


# These differ in their first lines or in the files beside them, so each needs a launch of its own.
WHICH = "print({0}.__file__.startswith(os.getcwd()))"
OWN_START = {
    "own_statistics": (f"import torch, statistics\n{WHICH.format('statistics')}", {"statistics.py": ""}, {}),
    "own_secrets": (f"import secrets\n{WHICH.format('secrets')}", {"secrets.py": "KEY = 1"}, {}),
    "own_package": (f"import torch, psutil\n{WHICH.format('psutil')}", {"psutil/__init__.py": ""}, {}),
    "vendored": (
        f"import sys, torch\nsys.path.insert(0, os.path.abspath('vendor'))\nimport yaml\n{WHICH.format('yaml')}",
        {"vendor/yaml.py": ""},
        {},
    ),
    "on_pythonpath": (f"import secrets\n{WHICH.format('secrets')}", {"lib/secrets.py": ""}, {"PYTHONPATH": "lib"}),
    "customized": (
        "import torch, sitecustomize\nprint(sitecustomize.PID == os.getpid())",
        {"lib/sitecustomize.py": "import os\nPID = os.getpid()"},
        {"PYTHONPATH": "lib"},
    ),
    "never_imports_torch": ("import sys\nprint({'torch', 'numpy', 'hydra', 'yaml'} & set(sys.modules))", {}, {}),
    "torch_is_not_there_early": ("import early, torch", {"early.py": "import sys\nprint('torch' in sys.modules)"}, {}),
    "variable_before_torch": (
        "os.environ['ATEN_CPU_CAPABILITY'] = 'default'\nos.environ['TORCH_LOGS'] = '+dynamo'\nimport logging, torch\n"
        "print(logging.getLogger('torch._dynamo').level)",
        {},
        {},
    ),
    "variable_in_a_module": (
        "import settings, torch\nprint(torch.get_num_threads())",
        {"settings.py": "import os\nos.environ['OMP_NUM_THREADS'] = '1'"},
        {},
    ),
    "variable_in_a_package": (
        "import installed, torch\nprint(torch.get_num_threads())",
        {"site-packages/installed.py": "import os\nos.environ['OMP_NUM_THREADS'] = '1'"},
        {"PYTHONPATH": "site-packages"},
    ),
    "variable_for_the_compiler": (
        "import torch\nos.environ['TORCHDYNAMO_VERBOSE'] = '1'\nimport torch._dynamo\n"
        "print(torch._dynamo.config.verbose)",
        {},
        {},
    ),
}
QUICK = ("own_secrets", "on_pythonpath", "never_imports_torch")


@pytest.mark.parametrize("case", [pytest.param(c, marks=() if c in QUICK else pytest.mark.long) for c in OWN_START])
def test_a_program_imports_what_it_would_under_python(project, case):
    body, others, env = OWN_START[case]
    for name, text in {"main.py": f"import os\n{body}", **others}.items():
        project.write(name, text)
    expected = project.python("main.py", env=env).out
    project.run("-l", "--script", "main.py", env=env)
    assert log_of(project.jobs()[0], "rank0.out") == expected
