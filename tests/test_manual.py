"""The manual's pages do what they say."""

import dataclasses
import os
import re
import sys
from pathlib import Path

from harness import ROOT

from orchestrate.runs.settings import Settings


def test_the_first_sweep(project):
    path = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    for words, language, code in re.findall(r"(?s)(.*?)```(\w+)\n(.*?)```", (ROOT / "docs/start.md").read_text()):
        if language == "sh":
            done = project.spawn("bash", "-ec", code, env=path).ends()
        else:
            project.write(re.search(r"Save this as `(.*?)`", words)[1], code)
    lr, checkpoint = done.out.split()
    assert lr == "0.03" and Path(checkpoint).exists() and project.jobs()[1]["result"] > 0.9


def test_every_launcher_key_is_listed():
    listed = set(re.findall(r"`(\w+)`", (ROOT / "docs/keys.md").read_text()))
    assert [key.name for key in dataclasses.fields(Settings) if key.name not in listed] == []
