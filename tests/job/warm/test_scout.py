"""Which openings start warm. A real scout runs each one as far as its import of torch, which is not made."""

import json
import os

import pytest

# Stand-ins for the small packages that these programs import first, which do as the real ones do at that point.
INSTALLED = {
    "rootutils.py": """
        import os, pathlib, sys
        def setup_root(start, indicator, pythonpath):
            root = next(each for each in pathlib.Path(start).resolve().parents if (each / indicator).exists())
            os.environ["PROJECT_ROOT"] = str(root)
            sys.path.insert(0, str(root))
    """,
    "gymnasium.py": "import logging, os, sys\nos.environ['SDL_AUDIODRIVER'] = 'dsp'\nlogging.root.addFilter(bool)",
    "click.py": "import gettext\n_ = gettext.translation('click', fallback=True)",
    "bitsandbytes.py": "import ctypes\nctypes.CDLL(None)\nimport torch",
    "media.py": "import tempfile\nFOLDER = tempfile.TemporaryDirectory()",
    "tracker.py": """
        import sys
        from importlib.machinery import PathFinder
        class Finder:
            def find_spec(self, name, path, target=None):
                return PathFinder.find_spec(name) if name == "torch" else None
        sys.meta_path.insert(0, Finder())
    """,
    "diary.py": "open('diary.txt', 'a').write('imported')",
}
OWN = {
    ".project-root": "",
    "kernels.py": "",
    "workspace.py": "import copy, threading\nclass Workspace:\n    keys = tuple()\nimport torch",
    "package/__init__.py": "from . import inner",
    "package/inner.py": "import dataclasses\n@dataclasses.dataclass\nclass Options:\n    size: int = 3\nimport torch",
}
# How the entry point of each public project begins, in our own words.
POPULAR = {
    "lightning-hydra-template": "import hydra, rootutils\nrootutils.setup_root(__file__, '.project-root', True)\n"
    "import torch",
    "diffusion_policy": "import sys\nsys.stdout = open(sys.stdout.fileno(), 'w', buffering=1)\n"
    "sys.stderr = open(sys.stderr.fileno(), 'w', buffering=1)\nimport hydra, omegaconf, workspace",
    "tdmpc2": "import os, warnings\nos.environ['MUJOCO_GL'] = os.getenv('MUJOCO_GL', 'egl')\n"
    "os.environ['TORCH_LOGS'] = '+recompiles'\nwarnings.filterwarnings('ignore')\nimport torch",
    "drqv2": "import warnings\nwarnings.filterwarnings('ignore', category=DeprecationWarning)\nimport os\n"
    "os.environ['MKL_SERVICE_FORCE_INTEL'] = '1'\nimport hydra, torch",
    "modded-nanogpt": "import os, sys, uuid\nwith open(sys.argv[0]) as file:\n    code = file.read()\n"
    "with open(os.path.join(os.path.dirname(sys.argv[0]), 'kernels.py')) as file:\n    code += file.read()\n"
    "os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'\nimport torch",
    "nanochat": "import os\nos.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'\nimport gc, media, torch",
    "minimind": "import os, sys\n__package__ = 'trainer'\n"
    "sys.path.append(os.path.abspath(os.path.join(os.path.dirname(__file__), '..')))\nimport torch",
    "TRL's sft.py": "import argparse\ndef parser():\n    import torch\nif __name__ == '__main__':\n    parser()",
    "fairseq": "import logging, os, sys\nlogging.basicConfig(level=os.environ.get('LOGLEVEL', 'INFO'), "
    "stream=sys.stdout)\nlogger = logging.getLogger('train')\nimport torch",
    "nanoGPT": "'''A docstring.'''\nimport math, pickle, time\nfrom contextlib import nullcontext\nimport torch",
    "DiT": "import torch\ntorch.backends.cudnn.allow_tf32 = True",
    "mae": "import argparse, datetime, json\nfrom pathlib import Path\nimport torch.backends.cudnn as cudnn",
    "dino": "import argparse, math\nfrom pathlib import Path\nimport torch.nn as nn",
    "detr": "import argparse, random\nfrom torch.utils.data import DataLoader",
    "cleanrl": "import random\nfrom dataclasses import dataclass\nimport gymnasium as gym\nimport torch",
    "stanford_alpaca": "import copy, logging\nfrom typing import Dict, Optional\nimport torch",
    "open-r1": "import logging, os, sys\nfrom package import inner",
    "the ImageNet example": "import shutil, warnings\nfrom enum import Enum\nimport torch.multiprocessing as mp",
    "yolov5": "import subprocess\ntry:\n    import absent_ml\nexcept ImportError:\n    absent_ml = None\nimport torch",
    "latent-diffusion": "import argparse, csv, glob, importlib\nimport torch",
    "open_clip": "import glob, re\nfrom functools import partial\nfrom torch import optim",
    "timm": "import importlib, logging\nfrom collections import OrderedDict\nimport torch.nn",
    "edm": "import re, json\nimport click\nimport torch",
    "qlora": "from collections import defaultdict\nimport bitsandbytes as bnb",
}
ALSO_WARM = {
    "reads its GPUs": "import os\ngpus = os.environ.get('CUDA_VISIBLE_DEVICES', '').split(',')\nimport torch",
    "reads its rank": "import os\nos.environ['CUDA_VISIBLE_DEVICES'] = os.environ['LOCAL_RANK']\nimport torch",
    "parses arguments": "import argparse\nparser = argparse.ArgumentParser()\nparser.add_argument('--lr', type=float)\n"
    "options = parser.parse_args()\nimport torch",
    "takes the time": "import datetime, time\nname = f'{datetime.datetime.now():%H}{time.time()}'\nimport torch",
    "changes its own objects": "import types\nc = types.SimpleNamespace()\nc.lr = 1\nd = {}\nd['a'] = 1\nimport torch",
    "changes its folder": "import os\nos.chdir(os.path.dirname(__file__))\nimport torch",
    "silences an import": "import warnings\nwith warnings.catch_warnings():\n    warnings.simplefilter('ignore')\n"
    "    import torch",
    "chooses how to plot": "import matplotlib\nmatplotlib.use('Agg')\nimport torch",
    "has a constant array": "import numpy\nMEAN = numpy.array([0.5])\nimport torch",
    "silences a logger": "import logging\nlogging.getLogger('PIL').setLevel('ERROR')\nimport torch",
    "loads .env": "from dotenv import load_dotenv\nload_dotenv()\nimport torch",
    "was saved on Windows": "\ufeffimport os\r\n\r\nos.environ['A'] = '1'\r\nimport torch\r\n",
}
COLD = {
    "print('hello')": "main.py:2 calls print before it imports torch",
    "open('log.txt', 'a').write('x')": "main.py:2 changes a file before it imports torch",
    "import pathlib; pathlib.Path('log.txt').touch()": "main.py:2 changes a file",
    "import pathlib; pathlib.Path('log.txt').mkdir()": "main.py:2 changes a file",
    "import tracker": "main.py:3 imports torch through a hook of tracker",
    "import logging; logging.getLogger('torch').setLevel(0)": "main.py:2 calls logging.setLevel",
    "import diary": "main.py:2 changes a file",
    "import subprocess; subprocess.run(['touch', 'log.txt'])": "main.py:2 calls subprocess.run",
    "import threading; threading.Thread(target=int).start()": "main.py:2 calls threading.__init__",
    "import random; random.seed(0)": "main.py:2 calls random.seed",
    "os.sched_setaffinity(0, {0})": "main.py:2 calls sched_setaffinity",
    "import warnings; warnings.warn = int": "main.py:2 changes warnings.warn",
    "import json; json.JSONEncoder.default = str": "main.py:2 changes json.JSONEncoder.default",
    "def patch(module): module.sep = '/'\npatch(os)": "main.py:2 changes module.sep",
    "from logging import root\nroot.level = 0": "main.py:3 changes root.level",
    "sys.modules['numpy'] = None": "main.py:2 changes sys.modules",
    "sys.meta_path.insert(0, sys.meta_path[0])": "main.py:2 calls insert",
    "import io; sys.stderr = io.StringIO()": "main.py:3 has replaced sys.stdout or sys.stderr",
    "os.environ['OMP_PROC_BIND'] = 'true'": "has OMP_PROC_BIND set",
    "import importlib; importlib.import_module('torch')": "main.py:2 imports torch in a way that cannot be preloaded",
    "raise ValueError": "the program raises ValueError",
}
FORECASTS = """
    import json, os, sys
    from orchestrate.backends import preload
    from orchestrate.backends.protocol import WarmStart
    from orchestrate.runs.records import Program
    def forecast(folder):
        path = [folder, os.path.abspath("site-packages"), *sys.path[1:]]
        return preload.forecast(WarmStart(Program("script", f"{folder}/main.py", ["--lr=${lr}"], folder, path)))
    print(json.dumps([forecast(folder) for folder in sys.argv[1:]]))
"""


@pytest.fixture(scope="module")
def forecasts(shared_project):
    """Return, for each opening, why it starts cold and the files that it has left."""
    openings = [*POPULAR.values(), *ALSO_WARM.values(), *(f"import os, sys\n{line}\nimport torch" for line in COLD)]
    for name, text in INSTALLED.items():
        shared_project.write(f"site-packages/{name}", text)
    folders = [shared_project.path / str(number) for number in range(len(openings))]
    for folder, opening in zip(folders, openings, strict=True):
        for name, text in OWN.items():
            shared_project.write(folder / name, text)
        (folder / "main.py").write_bytes(opening.encode())
    temporary = shared_project.path / "tmp"
    temporary.mkdir()
    script = shared_project.write("forecasts.py", FORECASTS)
    reasons = json.loads(shared_project.python(script, *folders, env={"TMPDIR": str(temporary)}).out)
    assert not os.listdir(temporary)
    left = [{"log.txt", "diary.txt"}.intersection(os.listdir(folder)) for folder in folders]
    return dict(zip([*POPULAR, *ALSO_WARM, *COLD], zip(reasons, left, strict=True), strict=True))


@pytest.mark.parametrize("name", [*POPULAR, *ALSO_WARM])
def test_an_opening_that_only_changes_its_own_process_starts_warm(forecasts, name):
    reason, _ = forecasts[name]
    assert reason is None


@pytest.mark.parametrize("line", COLD)
def test_any_other_is_stopped_before_it_acts_and_its_line_is_named(forecasts, line):
    reason, left = forecasts[line]
    assert COLD[line] in reason
    assert not left


def test_a_dry_run_names_the_line_and_runs_nothing(project):
    project.write("train.py", "import os\nos.mkdir('made')\nimport torch")
    assert (
        "train.py:2 calls mkdir before it imports torch" in project.run("-l", "--dry-run", "--script", "train.py").err
    )
    assert not (project.path / "made").exists()
    project.write("train.py", "import os\nos.environ['A'] = '1'\nimport torch")
    assert "cold" not in project.run("-l", "--dry-run", "--script", "train.py").err


@pytest.mark.parametrize("module", ["local.command_queue", "slurm.keeper", "slurm.packing.pool_queue"])
def test_no_process_has_numpy_before_an_opening_has_had_its_say(project, module):
    lines = f"import sys, orchestrate.backends.{module}, orchestrate.backends.preload as p; p.preload(None)"
    assert project.python("-c", f"{lines}; print('numpy' in sys.modules)").out == "False\n"


@pytest.mark.long
def test_a_sitecustomize_of_the_users_needs_a_cold_start(project):
    project.write("lib/sitecustomize.py", "")
    project.run("-l", "--script", project.write("train.py", "import tqdm"), env={"PYTHONPATH": "lib"})
    assert project.jobs()[0]["start"]["reason"].endswith("sitecustomize.py runs as Python starts")
