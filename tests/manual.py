"""Follows a page of the manual as its reader would, and compares the output that the page shows.

| A block of | Is |
|---|---|
| `console` | commands behind `$ `, each with its output. Every line that is shown must have been printed |
| `diff` | a change to the file that the text before it names last |
| any other kind | saved, if the text before it says "Save this as `NAME`" |

In shown output, `...` stands for any text. Dates, decimals, durations, hosts, Slurm's ids and /home/me/project
stand for their like. A command must succeed, unless the page has it echo its status.

    python tests/manual.py docs/guides/hangs.md    # prints each command's whole output too
"""

import os
import re
import shutil
import socket
import sys
import tempfile
from pathlib import Path

from harness import ROOT, Project

FOR_SLURM = ["docs/getting-started/cluster.md"]
FOR_SLURM += [f"docs/guides/{name}.md" for name in ("debugging", "preemption", "sbatch", "scaling")]

_BLOCK = re.compile(r"(?s)(.*?)^```(\w*)\n(.*?)^```$", re.MULTILINE)
_LIKE = {
    r"\d{4}-\d\d-\d\d[_ ]\d\d[-:]\d\d(-\d\d)?(-\d+)?": "DATE",
    r"-?\b\d+\.\d+(e[-+]\d+)?\b": "DECIMAL",
    r"\b(\d+h\d\dm|\d+m\d\ds|\d+s)\b": "DURATION",
    r"(?<=Slurm job )\d+": "ID",
    r"\bnode[12]\b": "NODE",
    r"[ \t]+": " ",
}


def _normal(text, folder, host):
    text = text.replace(folder, "FOLDER")
    text = re.sub(rf"\b{re.escape(host)}\b", "HOST", text)
    for pattern, name in _LIKE.items():
        text = re.sub(pattern, name, text)
    return [line.strip() for line in text.splitlines() if line.strip()]


def missing_lines(shown, printed, folder):
    """A printed line counts once."""
    left = _normal(printed, folder, socket.gethostname())
    missing = []
    for line in _normal(shown, "/home/me/project", "mybox"):
        pattern = ".*".join(map(re.escape, line.split("...")))
        found = next((each for each in left if re.fullmatch(pattern, each)), None)
        if found is None:
            missing.append(line)
        elif line != "...":
            left.remove(found)
    return missing


def changed(text, diff):
    """Apply each hunk. Its unchanged and removed lines must stand in the text exactly once."""
    for hunk in re.split(r"(?m)^@@.*\n", diff):
        lines = [line or " " for line in hunk.splitlines()]
        before = "".join(line[1:] + "\n" for line in lines if line[0] in " -")
        after = "".join(line[1:] + "\n" for line in lines if line[0] in " +")
        assert text.count(before) == 1, f"the file has these lines {text.count(before)} times:\n{before}"
        text = text.replace(before, after)
    return text


def play(project, page, say=lambda *_: None):
    """Return the commands that were run."""
    env = {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}", "COLUMNS": "120"}
    commands = []
    faults = []
    for words, kind, code in _BLOCK.findall((ROOT / page).read_text()):
        if kind == "diff":
            path = project.path / re.findall(r"`([\w/]+\.\w+)`", words)[-1]
            path.write_text(changed(path.read_text(), code))
        elif saved := re.search(r"Save this as\s`(.*?)`", words):
            project.write(saved[1], code)
        elif kind == "console":
            for command, shown in re.findall(r"(?m)^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", code):
                done = project.spawn("bash", "--norc", "-c", command, env=env).ends(None)
                printed = f"{done.out}\n{done.err}"
                say(f"$ {command}\n{printed}")
                commands.append(command)
                missing = missing_lines(shown, printed, str(project.path))
                if missing or done.returncode:
                    faults.append(f"$ {command}\nexit {done.returncode}, and lacks {missing} in:\n{printed[-3000:]}")
    assert not faults, "\n\n".join(faults)
    return commands


def with_examples(project):
    """Some pages are followed in a checkout."""
    shutil.copytree(ROOT / "examples", project.path / "examples")
    (project.path / "launch.py").symlink_to(ROOT / "launch.py")
    return project


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as top:
        reader = with_examples(Project(Path(top, "project")))
        try:
            play(reader, sys.argv[1], say=print)
        except AssertionError as faults:
            print("\n".join(line for line in str(faults).splitlines() if re.match(r"\$ |exit \d|the file", line)))
            sys.exit(1)
        finally:
            reader.close()
