"""Refuses an executable that starts ranks itself. Each of our ranks would run it, and train a whole copy of the job."""

import contextlib
import os
import re

from orchestrate.runs.records import Program, Size
from orchestrate.util.errors import Refused

_MOST_BYTES = 200_000
_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_PRINTED = re.compile(r"(?m)\b(echo|printf)\s[^;&|\n]*")
_LAUNCHER = re.compile(
    r"""(?:^|[\s;&|(/="'])(torchrun|torch\.distributed\.(?:run|launch)|accelerate\s+launch)(?=[\s"'])"""
    r"|(?:^|[;&|])\s*(?:\w+=\S*\s+)*(deepspeed)\s",
    re.MULTILINE,
)
_TESTS_ITS_RANK = re.compile(
    r"(\[|\btest|\bcase|\(\().*\b(RANK|LOCAL_RANK|SLURM_(PROC|LOCAL)ID|(TORCHELASTIC|ORCHESTRATE)_\w+)\b"
)
_JOINS_NODES = re.compile(r"--(nnodes|num[_-](machines|nodes))[=\s]+(?!1\b)|--(config[_-]file|hostfile)\b")


def refuse(program: Program, size: Size) -> None:
    """A script that looks at its rank may start the launcher only once, and one for each node may join the nodes."""
    if size.ranks == 1 or program.runner not in ("exec", "module"):
        return
    words = [program.target, *program.argv] if program.runner == "exec" else [program.target]
    text = "\n".join([" ".join([*words, ""]), *map(_shell_script, words)])
    text = _PRINTED.sub("", _COMMENT.sub("", text))
    found = _LAUNCHER.search(text)
    joins_nodes = size.tasks_per_node == 1 and _JOINS_NODES.search(" ".join([text, *program.argv]))
    if not found or joins_nodes or _TESTS_ITS_RANK.search(text):
        return
    name = os.path.basename(program.target)
    raise Refused(
        f"{name} starts ranks itself, with {found[1] or found[2]}, and each of the job's {size.ranks} ranks would "
        "run it: you would get that many separate trainings. Start the training there with plain `python`, or "
        "launch the training's own file with --script. To keep your launcher, use -n 1 on one node."
    )


def _shell_script(path: str) -> str:
    """Return the text of a shell script, and nothing for any other word."""
    with contextlib.suppress(OSError, ValueError):
        if os.path.isfile(path):
            with open(path, errors="replace") as file:
                text = file.read(_MOST_BYTES)
            if path.endswith(".sh") or re.match(r"#!.*sh\b", text):
                return text
    return ""
