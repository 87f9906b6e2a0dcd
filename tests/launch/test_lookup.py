import sys

import pytest

from orchestrate.launch import lookup

FILES = {
    "plain.py": "def train(cfg): ...\nclass Net: ...",
    "package/__init__.py": "from package.inner import train as alias",
    "package/inner.py": "def train(cfg): ...",
    "starred.py": "from plain import *",
    "bare/inner.py": "def train(cfg): ...",
    "renamed.py": "# This was fit, before.\ndef train(cfg): return 'fit'",
    "lazy.py": "def __getattr__(name): ...",
    "broken.py": "def train(cfg:",
}


@pytest.mark.parametrize(
    ("target", "words"),
    [
        ("plain.train", None),
        ("plain.Net.build", None),
        ("package.alias", None),
        ("package.inner.train", None),
        ("starred.train", None),
        ("bare.inner.train", None),
        ("plain.trian", "plain.py has no 'trian'. Did you mean 'train'?"),
        ("package.inner.fit", "inner.py has no 'fit'"),
        ("bare.other.train", "no such module"),
        ("plain", "no such module"),
        ("renamed.fit", "renamed.py has no 'fit'"),
        ("lazy.anything", None),
        ("broken.other", None),
    ],
)
def test_a_target_is_judged_without_importing_it(tmp_path, monkeypatch, target, words):
    for name, text in FILES.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path)
    problem = lookup.problem_with(target)
    assert words in problem if words else problem is None
    assert target.partition(".")[0] not in sys.modules
