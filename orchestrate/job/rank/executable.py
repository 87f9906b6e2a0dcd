"""Runs in the rank of an `--exec` job, and in a service: starts a program or a script as it was at the launch."""

import os
import re
import shlex
import signal
from pathlib import Path
from typing import NoReturn

from orchestrate.job.view import starting
from orchestrate.job.view.choices import RUN
from orchestrate.runs.records import Program
from orchestrate.util import environment, processes

_SHEBANG = re.compile(rb"#![ \t]*(\S+)[ \t]*(.*?)[ \t]*\n")
_SHELL = re.compile(rb"\b(ba|da|k|z|a)?sh\b")
_SETS_PYTHONPATH = re.compile(rb"(?m)((?:^|;|&&)[ \t]*(?:(?:export|exec|env|\w+=\S*)[ \t]+)*PYTHONPATH=)(?=\S)")
_USES_ITS_PATH_AFTER_CD = re.compile(rb"(?s)\b(cd|pushd)\s[^\n]*\n.*(\$\{?0|BASH_SOURCE)")
_DEEPER_THAN_ANY_FOLDER = 32


def become(program: Program) -> NoReturn:
    choices = starting.from_environment()
    if choices is None:
        processes.become([program.target, *program.argv])
    starting.pass_on()
    choices.ask(RUN, program.target, *program.argv)
    copy = choices.to_read(program.target)
    text = Path(copy).read_bytes() if copy else b""
    if shebang := _SHEBANG.match(text):
        interpreter = [os.fsdecode(word) for word in shebang.groups() if word]
        if b"python" in shebang[0]:  # Python gets the copy through its own view.
            processes.become([*interpreter, program.target, *program.argv])
        if _SHELL.search(shebang[0]):
            script = _stand_in(program.target, text[shebang.end() :])
            processes.become([*interpreter, script, *program.argv])
    entry = choices.entry(program.target)
    has_changed = entry is not None and not entry.seems_unchanged()
    processes.become([copy if copy and has_changed else program.target, *program.argv])


def become_shell(text: str) -> NoReturn:
    """Run shell text, such as a service's command. The Pythons that it starts see the snapshot."""
    for signum in (signal.SIGPIPE, signal.SIGXFSZ):  # Python ignores these for itself.
        signal.signal(signum, signal.SIG_DFL)
    text = os.fsdecode(text.encode(errors="surrogateescape"))  # A batch job's locale may be plain ASCII.
    if choices := starting.from_environment():
        starting.pass_on()
        choices.ask(RUN, "bash", "-c", text)
        text = os.fsdecode(_keeping_the_view(os.fsencode(text)))
    processes.become(["bash", "--norc", "-c", text])  # Under sshd, bash would read ~/.bashrc.


def _keeping_the_view(script: bytes) -> bytes:
    """A script that sets PYTHONPATH would take our `sitecustomize` away from its Pythons."""
    site = os.fsencode(shlex.quote(starting.site_folder()) + os.pathsep)
    return _SETS_PYTHONPATH.sub(lambda match: match[1] + site, script)


def _stand_in(target: str, body: bytes) -> str:
    """Write a copy of a shell script, go to where a relative path leads to that, and return the path.

    A shell reads its script bit by bit, so it must have a copy. But scripts find their project by `$0`. So the copy's
    first line returns to the working directory, from which the same relative path leads to the script in the project.
    """
    cwd = os.getcwd()
    private = Path(os.environ[environment.SOCKETS], "script")
    path = os.path.join(".", os.path.relpath(target))
    start = private / cwd.lstrip("/")
    if _USES_ITS_PATH_AFTER_CD.search(body):  # The root is its own parent, so this path holds from any folder.
        path = "../" * _DEEPER_THAN_ANY_FOLDER + target.lstrip("/")
        start = private / ("d/" * _DEEPER_THAN_ANY_FOLDER)
    is_linked = os.path.realpath(os.environ.get("PWD", cwd)) == cwd
    first_line = f"cd {shlex.quote(os.environ.get('PWD', cwd) if is_linked else cwd)} || exit; unset OLDPWD\n"
    copy = Path(os.path.normpath(start / path))
    for folder in (start, copy.parent):
        folder.mkdir(parents=True, exist_ok=True)
    copy.write_bytes(os.fsencode(first_line) + _keeping_the_view(body))
    os.chdir(start)
    return path
