"""A library is imported once for all ranks only if that gives each of them what its own import would."""

import json
import os
import shutil
import sysconfig

import pytest
import yaml
from harness import log_of

# The stand-in takes the name of a library that is preloaded, and notes which process has imported it.
LIBRARY = "import os, random, sys\nIMPORTER = os.readlink('/proc/self')\nVALUE = None\n"
PROGRAM = """
    import json, os, sys
    sys.path.insert(0, os.path.abspath("../site-packages"))
    {opening}
    import einops
    is_preloaded = int(einops.IMPORTER) != os.getpid()
    print(json.dumps([is_preloaded, {value}]))
"""
HYDRA_MAIN = "\nimport hydra\n@hydra.main(version_base=None)\ndef main(cfg): pass\nmain()"


def ranks_see(project, library, opening="", value="einops.VALUE", settings=("-n2",)):
    """Return for each rank whether the library was preloaded, and the value."""
    project.write("../site-packages/einops.py", LIBRARY + library)
    project.write("train.py", PROGRAM.format(opening=opening, value=value))
    project.run("-l", "--script", "train.py", *settings)
    logs = [log_of(job, f"rank{rank}.out") for job in project.jobs() for rank in range(2 if "-n2" in settings else 1)]
    return [json.loads(log.splitlines()[-1]) for log in logs]


def test_it_is_imported_under_the_variables_and_filters_that_the_opening_has_set(project):
    library = "import warnings\nwarnings.warn('shown'); warnings.warn('hidden')\nVALUE = os.environ['CHOICE']\n"
    library += "os.environ['ANSWER'] = 'its own'"
    opening = "import warnings; warnings.filterwarnings('ignore', 'hidden'); os.environ['CHOICE'] = 'a'"
    seen = ranks_see(project, library, opening, "einops.VALUE, os.environ['ANSWER']")
    assert seen == [[True, "a", "its own"]] * 2
    errors = log_of(project.jobs()[0], "rank1.err")
    assert errors.count("UserWarning: shown") == 1
    assert "UserWarning: hidden" not in errors


@pytest.mark.new_interpreters
def test_a_script_gets_hydra_preloaded_only_if_it_asks_for_it(project):
    assert ranks_see(project, "", value="'omegaconf' in sys.modules") == [[True, False]] * 2
    opening = "import tqdm, omegaconf; VALUE = omegaconf.OmegaConf.create({'a': 1, 'b': '${a}'}).b"
    assert ranks_see(project, "", opening, "VALUE") == [[True, 1]] * 2


@pytest.mark.new_interpreters
@pytest.mark.parametrize("kind", ["--script", "--app"])
@pytest.mark.parametrize("was_on_path", [False, True])
def test_a_program_gets_the_package_of_the_environment_that_it_puts_first(project, kind, was_on_path):
    """The usual one is preloaded: for Hydra, or because the script asks for a package that Hydra needs."""
    other = project.path.parent / "other/site-packages"
    shutil.copytree(os.path.dirname(yaml.__file__), other / "yaml")
    opening = f"import sys; sys.path.insert(0, {str(other)!r}); import yaml, tqdm; print(yaml.__file__)"
    program = project.write("train.py", opening + (HYDRA_MAIN if kind == "--app" else ""))
    env = {"PYTHONPATH": f"{sysconfig.get_path('purelib')}:{other}"} if was_on_path else {}
    project.run("-l", kind, program, env=env)
    assert log_of(project.jobs()[0], "rank0.out") == f"{other}/yaml/__init__.py\n"


def test_a_rank_whose_opening_sets_another_value_starts_anew(project):
    opening = "os.environ['CHOICE'] = str(int(os.environ['RANK']))"
    assert ranks_see(project, "VALUE = os.environ['CHOICE']", opening) == [[True, "0"], [False, "1"]]
    reason = "on rank 1, train.py:4 imports einops under another value of CHOICE than it was preloaded with"
    assert reason in log_of(project.jobs()[0], "starts.jsonl")


@pytest.mark.new_interpreters
def test_a_rank_that_starts_anew_has_done_nothing_twice(project):
    project.write("../site-packages/noisy.py", "print('a greeting')")
    opening = "import noisy; int(os.environ['RANK']) and open('log.txt', 'a').write('once'); import numpy"
    ranks_see(project, "", opening)
    [job] = project.jobs()
    assert "on rank 1, train.py:3 changes a file" in log_of(job, "starts.jsonl")
    assert (project.path / "log.txt").read_text() == "once"
    assert [log_of(job, f"rank{rank}.out").count("a greeting") for rank in range(2)] == [1, 1]


@pytest.mark.long
def test_each_job_has_its_own_value_of_a_swept_variable(project):
    settings = ["+hydra.job.env_set.CHOICE=${choice}", "+choice=a,b"]
    assert ranks_see(project, "VALUE = os.environ['CHOICE']", settings=settings) == [[True, "a"], [False, "b"]]


def test_a_generator_that_it_has_left_unseeded_differs_between_ranks(project):
    library = "VALUE = random.Random(), random.Random(0)"
    first, second = ranks_see(project, library, value="*(each.random() for each in einops.VALUE)")
    assert first[0] and second[0]
    assert first[1] != second[1]
    assert first[2] == second[2]


def test_one_that_keeps_main_has_the_programs(project):
    assert ranks_see(project, "import __main__ as VALUE", value="vars(einops.VALUE) is globals()") == [[True, True]] * 2


@pytest.mark.parametrize("change", ["gc.freeze()", "gc.unfreeze()"])
def test_a_file_that_is_left_open_is_finished_whatever_the_program_has_frozen(project, change):
    value = f"(log := open('log.txt', 'w')).write('loss'), setattr(einops, 'log', log), {change}"
    assert ranks_see(project, "", "import gc", value, settings=()) == [[True, 4, None, None]]
    assert (project.path / "log.txt").read_text() == "loss"


@pytest.mark.parametrize(("mode", "is_taken_apart"), [("O_RDONLY", False), ("O_WRONLY", True)])
def test_it_is_taken_apart_only_if_the_program_still_writes_to_a_file(project, mode, is_taken_apart):
    library = "class Witness:\n    def __del__(self, make=os.mkdir): make('freed')\nWITNESS = Witness()"
    project.write("../site-packages/einops.py", LIBRARY + library)
    lines = ["import os, sys", "sys.path.insert(0, os.path.abspath('../site-packages'))", "import einops, orchestrate"]
    lines += ["orchestrate.log(loss=1)", "orchestrate.should_stop()", f"os.open('data.bin', os.O_CREAT | os.{mode})"]
    project.run("-l", "--script", project.write("train.py", "\n".join(lines)))
    assert (project.path / "freed").exists() == is_taken_apart


UNSHAREABLE = {
    "its rank": "VALUE = os.environ.get('RANK')",
    "all variables": "VALUE = os.environ.copy().get('RANK')",
    "its process id": "VALUE = os.getpid()",
    "a random name": "import uuid\nVALUE = uuid.uuid4().hex",
    "a temporary folder": "import tempfile\nFOLDER = tempfile.TemporaryDirectory()\nVALUE = FOLDER.name",
    "a thread": "import threading, time\nthreading.Thread(target=time.sleep, args=[9], daemon=True).start()",
    "an open file": "FILE = open(__file__)",
    "a signal": "import signal\nsignal.signal(signal.SIGALRM, print)",
    "a seed": "random.seed(0)",
    "a module of the project": "import own",
}
IN_CI = ("its rank", "a random name", "a thread", "a module of the project")


@pytest.mark.slow
@pytest.mark.parametrize("taken", [n if n in IN_CI else pytest.param(n, marks=pytest.mark.long) for n in UNSHAREABLE])
def test_each_rank_imports_one_that_takes(project, taken):
    project.write("own.py", "")
    first, second = ranks_see(project, UNSHAREABLE[taken])
    assert (first[0], second[0]) == (False, False)
    assert first[1] is None or first[1] != second[1]


def test_one_that_writes_does_so_once_for_each_rank_and_is_not_tried_again(project):
    library = "open('log.txt', 'a').write('x')"
    ranks_see(project, library)
    assert (project.path / "log.txt").read_text() == "xx"
    [remembered] = project.path.glob(".state/orchestrate/*.imports")
    before = remembered.stat().st_mtime_ns
    ranks_see(project, library)
    assert remembered.stat().st_mtime_ns == before


FRAMEWORKS = """
    import json, os, random, sys
    import lightning, pytorch_lightning, torchmetrics, datasets, wandb
    from transformers import Trainer
    import threadpoolctl, torch
    from wandb.sdk.data_types._private import MEDIA_TMP
    modules = [lightning.pytorch.utilities, pytorch_lightning.utilities, torchmetrics.utilities.prints]
    folders = [MEDIA_TMP.name, wandb.Artifact._TMP_DIR.name]
    print(json.dumps({
        "importer": wandb.Settings.model_fields["x_stats_pid"].default,
        "ranks": [module.rank_zero_only.rank for module in modules],
        "own": [*filter(os.path.isdir, folders), datasets.fingerprint.generate_random_fingerprint(), random.random()],
        "threads": [torch.get_num_threads(), *(pool["num_threads"] for pool in threadpoolctl.threadpool_info())],
    }))
"""


@pytest.mark.slow
def test_the_frameworks_are_imported_once_and_each_rank_has_its_own_rank_folders_and_names(project):
    (project.path / "tmp").mkdir()
    script = project.write("train.py", FRAMEWORKS)
    settings = ["-n2", "+n=0,1", "hydra.launcher.cpus_per_task=1"]
    project.run("-l", "--script", script, *settings, env={"TMPDIR": str(project.path / "tmp")})
    seen = [json.loads(log_of(job, f"rank{rank}.out")) for job in project.jobs() for rank in range(2)]
    assert [job["start"] for job in project.jobs()] == [{"warm": True, "reason": None}] * 2
    assert len({each["importer"] for each in seen}) == 1
    assert [each["ranks"] for each in seen] == [[0] * 3, [1] * 3] * 2
    assert len({value for each in seen for value in each["own"]}) == 16
    assert {count for each in seen for count in each["threads"]} == {1}
    assert not list(project.path.glob("tmp/*wandb*"))
