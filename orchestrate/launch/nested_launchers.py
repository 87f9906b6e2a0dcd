"""Refuses an executable that starts ranks itself. Each of our ranks would run it, and train a whole copy of the job."""

import contextlib
import os
import re
from collections.abc import Iterator

from orchestrate.runs import files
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
_FOLDER_IN_A_VARIABLE = re.compile(r"""(\$\w+|[})`])"?/""")  # As in `$HERE/train.sh` or `$(dirname "$0")/train.sh`.
_PATH = re.compile(r"[\w./-]*/[\w.-]+|[\w.-]+\.sh\b")


def refuse(program: Program, size: Size) -> None:
    """A script that looks at its rank may start the launcher only once, and one for each node may join the nodes."""
    if size.ranks == 1 or program.runner not in ("exec", "module"):
        return
    words = [program.target, *program.argv] if program.runner == "exec" else [program.target]
    command = _without_remarks(" ".join([*words, ""]))
    paths = [os.path.join(program.cwd, word) for word in words]
    for name, text in [(program.target, command), *_scripts(paths, program.cwd, command, set())]:
        found = _LAUNCHER.search(text)
        joins_nodes = size.tasks_per_node == 1 and _JOINS_NODES.search(" ".join([text, *program.argv]))
        if found and not joins_nodes and not _TESTS_ITS_RANK.search(text):
            raise Refused(
                f"{os.path.basename(name)} starts ranks itself, with {found[1] or found[2]}, and each of the job's "
                f"{size.ranks} ranks would run it: you would get that many separate trainings. Start the training "
                "there with plain `python`, or launch the training's own file with --script. To keep your launcher, "
                "use -n 1 on one node."
            )


def _scripts(paths: list[str], cwd: str, callers: str, seen: set[str]) -> Iterator[tuple[str, str]]:
    """Yield the shell scripts among `paths`, and those that they name. Each one's text begins with its callers'."""
    for path in filter(os.path.isfile, paths):
        if os.path.realpath(path) in seen:
            continue
        seen.add(os.path.realpath(path))
        own = _without_remarks(_shell_script(path))
        if not own:
            continue
        text = f"{callers}\n{own}"
        yield path, text
        named = _PATH.findall(_FOLDER_IN_A_VARIABLE.sub(" ./", own))
        called = [os.path.join(folder, word) for word in named for folder in (cwd, os.path.dirname(path))]
        yield from _scripts(called, cwd, text, seen)


def _without_remarks(text: str) -> str:
    return _PRINTED.sub("", _COMMENT.sub("", text))


def _shell_script(path: str) -> str:
    """Return the text of a shell script, and nothing for any other file."""
    with contextlib.suppress(OSError):
        text = files.read_unnoticed(path, min(os.path.getsize(path), _MOST_BYTES)).decode(errors="replace")
        if path.endswith(".sh") or re.match(r"#!.*sh\b", text):
            return text
    return ""
