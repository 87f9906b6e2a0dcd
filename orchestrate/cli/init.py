"""The subcommand `init`: a small project to start from, and on a cluster its site file."""

import argparse
import os
import re
import shlex
from pathlib import Path

from orchestrate.backends.slurm import scheduler
from orchestrate.cli.options import option, subcommand, switch
from orchestrate.console.screen import Screen
from orchestrate.util.errors import Refused
from orchestrate.util.words import plain

_TEMPLATES = Path(__file__).with_name("starter")
_FILES = ("conf/config.yaml", "train.py")


@subcommand(
    "write a starter project and, on a Slurm cluster, a site file",
    option("folder", nargs="?", default=".", help="where to write (default: the current folder)"),
    switch("--site", help="write only the site file, which holds this cluster's settings"),
)
def do_init(options: argparse.Namespace) -> int:
    folder = Path(options.folder)
    site, site_files = _site_file(is_required=options.site)
    taken = [name for name in (*site_files, *_FILES) if os.path.lexists(folder / name)]
    contents = {name: text for name, text in site_files.items() if name not in taken}
    has_starter = not (options.site or set(_FILES).intersection(taken))
    if has_starter:
        contents = _starter(folder) | contents
    if not contents:
        names = " and ".join(str(folder / name) for name in taken)
        raise Refused(f"there is already {names}, so nothing was written. Give `init` a new folder.")
    for name, content in contents.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        with (folder / name).open("xb") as file:
            file.write(content)
    lines = [f"wrote {', '.join(contents)}. Try:", *_next_commands(folder, site, has_starter)]
    Screen().table("\n  ".join(map(plain, lines)), "out")
    return 0


def _starter(folder: Path) -> dict[str, bytes]:
    contents = {name: (_TEMPLATES / f"{os.path.basename(name)}.in").read_bytes() for name in _FILES}
    if not os.path.lexists(folder / ".gitignore"):
        contents[".gitignore"] = b"outputs/\n__pycache__/\n"
    return contents


def _site_file(is_required: bool) -> tuple[str | None, dict[str, bytes]]:
    """Return the site's name and its file, or nothing on a machine without Slurm."""
    from orchestrate.backends.slurm import site
    from orchestrate.cli import site_file

    try:
        found = site.survey()
    except scheduler.Unreachable as problem:
        if is_required:
            raise Refused(f"cannot ask Slurm: {problem}. Run `init --site` on a cluster's login node.") from None
        if isinstance(problem, scheduler.Silent):
            Screen().say(f"warning: there is no site file, as {problem}. `init --site` writes it later")
        return None, {}
    name = re.sub(r"[^\w-]", "_", found.name, flags=re.ASCII)
    return name, {f"conf/site/{name}.yaml": site_file.text(found, name).encode()}


def _next_commands(folder: Path, site: str | None, has_starter: bool) -> list[str]:
    commands = [] if folder.samefile(".") else [f"cd {shlex.quote(str(folder))}"]
    if site is None:
        return [*commands, "orchestrate -l --app train.py lr=0.001,0.01 seed=0,1", "orchestrate status --group"]
    program = "--app train.py lr=0.001,0.01" if has_starter else "-n 2 --script YOUR_SCRIPT.py"
    commands.append(f"grep -n TODO conf/site/{site}.yaml")
    return [*commands, f"orchestrate doctor -g site={site}", f"orchestrate -g site={site} {program}"]
