"""A program starts warm only if nothing that it does before importing torch could matter to that import."""

import pytest

from orchestrate.job.rank import import_scan
from orchestrate.runs.records import Program

BESIDE = {
    "plain.py": "import os\nSIZE = 3\ndef f():\n    print()",
    "with_torch.py": "import torch.nn as nn\nprint()",
    "acts.py": "import os\nos.environ['A'] = '1'",
    "package/__init__.py": "from . import inner",
    "package/inner.py": "from .deep.most import f",
    "package/deep/most.py": "import torch",
    "circle.py": "import main",
}


@pytest.mark.parametrize(
    ("source", "is_warm"),
    [
        ('"""Doc."""\nimport os, json\nN: int = 3\nclass A:\n    b = 1\nfrom torch import nn\nprint()', True),
        ("import plain, circle, with_torch", True),
        ("from package import inner", True),
        ("try:\n    import absent\nexcept ImportError:\n    absent = None\nimport lightning as L", True),
        ("import torch, sys\nsys.path.append('lib')", True),
        ("\ufeffimport torch\r\n", True),
        ("import os", False),
        ("def main():\n    import torch\nmain()", False),
        ("import acts, torch", False),
        ("import os\nos.environ['A'] = '1'\nimport torch", False),
        ("import dotenv\nloaded = dotenv.load_dotenv()\nimport torch", False),
        ("class A:\n    print()\nimport torch", False),
        ("try:\n    import absent\nexcept ImportError:\n    import torch", False),
        ("if TYPE_CHECKING:\n    import torch", False),
        ("import torch, sys\nsys.path.insert(0, 'vendor')", False),
        ("import torch, os\nos.environ['TORCHINDUCTOR_CACHE_DIR'] = 'x'", False),
        ("import torch\n(", False),
    ],
)
@pytest.mark.parametrize("runner", ["", "module"])
def test_which_programs_start_warm(project, source, is_warm, runner):
    for name, text in (BESIDE | {"main.py": source}).items():
        project.write(name, text)
    target = "main" if runner else str(project.path / "main.py")
    program = Program("script", target, [], str(project.path), [str(project.path)], runner=runner)
    assert import_scan.gains_from_warm_torch(program) == is_warm


def test_the_built_in_task_starts_warm(tmp_path):
    program = Program("function", str(tmp_path), [], str(tmp_path), [str(tmp_path)])
    assert import_scan.read(program, "orchestrate.reference.trainer.train").suits_warm_torch
