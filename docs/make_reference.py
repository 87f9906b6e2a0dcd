"""Writes the reference of commands, settings and the Python API from the source: `make reference`.

A test fails while the pages in the repository differ from what this would write.
"""

import argparse
import ast
import dataclasses
import inspect
import json
import re
import textwrap
from pathlib import Path

from omegaconf import OmegaConf

import orchestrate
from orchestrate.cli import flags
from orchestrate.runs.service_settings import Service
from orchestrate.runs.settings import Settings

DOCS = Path(__file__).resolve().parent
_NOTICE = "<!-- `make reference` writes this page from {}. Edit that. -->"

_COMMANDS = """
`orchestrate` and a checkout's `python launch.py` are the same command. With `-l`, `-g` or `--debug` it launches jobs,
and otherwise it takes a subcommand. RUN is a run's folder or name, and by default the latest run of this directory.
A job is named by its folder, or as `NAME/JOB`. The guide for scripts lists the
[exit statuses](../guides/scripts.md#exit-statuses).
"""
_SETTINGS = """
Each setting is under `hydra.launcher`, as in `hydra.launcher.max_restarts=3`. Give it on the command line, in an
experiment file, in a site file or in your program's config. All settings of hydra-submitit-launcher are among them.
On your own machine, those that only Slurm needs are ignored.

The defaults neither change nor end your program unasked. The built-in task, which runs when you name no program, has
safer defaults, which are noted below.
"""
_API = """
```python
import orchestrate, pandas

run = orchestrate.launch({"lr": orchestrate.sweep([0.1, 0.2])}, app="train.py", name="lr")
run.wait()
pandas.DataFrame(run.table())
run.best("val_accuracy").dir
```

Launching works from a notebook, or from a program that has threads, CUDA or Hydra of its own. It changes nothing in
your process, and does not import torch. A launch's warnings go to your stderr, and the ranks' output is in
`job.logs()`.
"""
_LAUNCHING = ("launch", "sweep", "hold", "Run", "Job", "Refused")


def _page(title, source, introduction, parts):
    return "\n\n".join([f"# {title}", _NOTICE.format(source), introduction.strip(), *parts]) + "\n"


def _table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def commands():
    launch = flags.launch_parser()
    parts = ["## Launching", "`orchestrate (-l | -g | --debug) [OPTIONS] [key=value ...] [-- ARGUMENTS]`"]
    for group in launch._action_groups:
        if rows := [_option(action) for action in group._group_actions if action.option_strings]:
            title = [] if group.title == "options" else [f"### {group.title[0].upper()}{group.title[1:]}"]
            parts += [*title, _table(["Option", "Meaning"], rows)]
    for name, subcommand in flags.subcommands().items():
        actions = [each for each in subcommand.parser(name)._actions if each.dest != "help"]
        rows = [_option(action) for action in actions if action.help != argparse.SUPPRESS]
        parts += [f"## {name}", _sentence(subcommand.purpose), _table(["Argument", "Meaning"], rows)]
    return _page("Commands", "orchestrate/cli/", _COMMANDS, parts)


def _option(action):
    value = action.metavar or action.dest.upper()
    if action.choices:
        value = "|".join(action.choices)
    if action.nargs in ("?", "*"):
        value = f"[{value}{' ...' if action.nargs == '*' else ''}]"
    names = ", ".join(action.option_strings)
    return [f"`{' '.join(filter(None, [names, '' if action.nargs == 0 else value]))}`", _as_markdown(action.help)]


def _as_markdown(text):
    """Help is plain text, in which options and references to a config are to become code."""
    pieces = re.split(r"(`[^`]*`)", text.replace("%%", "%"))
    pattern = r"(?<![\w-])--?[a-z][\w-]*|\$\{[^}]*\}|@hydra\.main|\*"
    return "".join(each if each.startswith("`") else re.sub(pattern, r"`\g<0>`", each) for each in pieces)


def _sentence(text):
    return f"{text[0].upper()}{_as_markdown(text[1:])}."


def settings():
    built_in = OmegaConf.to_container(OmegaConf.load(DOCS.parent / "conf/config.yaml"))
    safer = built_in["hydra"]["launcher"] | {key: built_in[key] for key in ("nodes", "tasks_per_node")}
    parts = []
    for heading, rows in _documented(Settings, safer).items():
        parts += [f"## {heading}", _table(["Setting", "Default", "Meaning"], rows)]
    (rows,) = _documented(Service, {}).values()
    parts += [
        "## A service",
        "These are under `hydra.launcher.services.NAME`.",
        _table(["Setting", "Default", "Meaning"], rows),
    ]
    return _page("Settings", "orchestrate/runs/settings.py", _SETTINGS, parts)


def _documented(kind, safer):
    """Return a row for each field, under the comment that is its heading. A field without a docstring is an error."""
    source = inspect.getsource(kind)
    body = ast.parse(source).body[0].body
    fields = {each.name: each for each in dataclasses.fields(kind)}
    sections = {}
    for statement, following in zip(body, [*body[1:], None], strict=True):
        if isinstance(statement, ast.AnnAssign):
            above = "\n".join(source.splitlines()[: statement.lineno])
            heading = ["", *re.findall(r"(?m)^    # (.*)$", above)][-1]
            field = fields[statement.target.id]
            meaning = " ".join(following.value.value.split())
            if "choices" in field.metadata:
                choices = [_value(each) for each in field.metadata["choices"] if each is not None]
                if not all(each in meaning for each in choices):
                    meaning += f" One of {', '.join(choices)}."
            if safer.get(field.name, field.default) != field.default:
                meaning += f" The built-in task has {_value(safer[field.name])}."
            sections.setdefault(heading, []).append([f"`{field.name}`", _value(field.default), meaning])
    return sections


def _value(value):
    if value is None or value is dataclasses.MISSING:
        return ""
    return f"`{value if isinstance(value, str) else json.dumps(value)}`"


def api():
    helpers = [name for name in orchestrate.__all__ if name not in _LAUNCHING]
    parts = ["## Launching, and reading results", *(_described(name) for name in _LAUNCHING)]
    parts += ["## Inside a training program", "[Helpers for a training loop](../concepts/helpers.md) explains these."]
    return _page("Python API", "the docstrings of `orchestrate.__all__`", _API, [*parts, *map(_described, helpers)])


def _described(name):
    thing = getattr(orchestrate, name)
    parts = [f"### {name}"]
    if name == "Job":
        names = ", ".join(f"`{each.name}`" for each in dataclasses.fields(thing) if not each.name.startswith("_"))
        parts += [inspect.getdoc(thing), f"It has {names}."]
    elif name == "Refused":
        parts.append(inspect.getdoc(thing))
    else:
        parts += [f"```python\n{_call(f'orchestrate.{name}', thing)}\n```", inspect.getdoc(thing)]
    for member, value in vars(thing).items() if name in ("Run", "Job", "Checkpoints") else ():
        if not member.startswith("_"):
            call = _call(f"{name.lower()}.{member}", value) if inspect.isfunction(value) else f"{name.lower()}.{member}"
            parts += [f"**`{' '.join(call.split())}`**", inspect.getdoc(value)]
    return "\n\n".join(parts)


def _call(name, function):
    """Return the signature without its annotations, which name private types."""
    parameters = [each for each in inspect.signature(function).parameters.values() if each.name != "self"]
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    return textwrap.fill(f"{name}{bare}", 100, subsequent_indent="    ")


PAGES = {"commands.md": commands, "settings.md": settings, "api.md": api}

if __name__ == "__main__":
    for page, make in PAGES.items():
        (DOCS / "reference" / page).write_text(make())
