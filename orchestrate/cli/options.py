"""How a subcommand declares its flags, and the flags that several subcommands, or a subcommand and a launch, share."""

import argparse
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from orchestrate import backends
from orchestrate.util.configs import quoted
from orchestrate.util.words import command_name, plain

Option = Callable[[Any], object]  # An option adds itself to a parser, or to a group of one.
Serve = Callable[[argparse.Namespace], int]


class _KeepLast(argparse.Action):
    """Stores a value as argparse does, but not in silence where that replaces another."""

    _earlier: Any = None

    def __call__(self, parser: Any, namespace: argparse.Namespace, value: Any, flag: str | None = None) -> None:
        if flag and self._earlier not in (None, value):
            said = f"warning: {flag} is given more than once, so {value!r} counts and {self._earlier!r} does not"
            print(plain(said), file=sys.stderr)
        self._earlier = value
        setattr(namespace, self.dest, value)


class Parser(argparse.ArgumentParser):
    """Make a new one for each command line."""

    def __init__(self, *arguments: Any, **details: Any) -> None:
        super().__init__(*arguments, **details)
        self.register("action", None, _KeepLast)


@dataclass(frozen=True)
class Subcommand:
    purpose: str
    options: tuple[Option, ...]
    serve: Serve  # Returns the command's exit status.

    def __call__(self, options: argparse.Namespace) -> int:
        return self.serve(options)

    def parser(self, name: str) -> argparse.ArgumentParser:
        description = f"{self.purpose[0].upper()}{self.purpose[1:]}."
        parser = Parser(f"{command_name()} {name}", description=description, allow_abbrev=False)
        parser.set_defaults(subcommand=self)
        for add_to in self.options:
            add_to(parser)
        parser.add_argument(
            "--on",
            metavar="HOST[:DIR]",
            help="work on HOST over ssh; not needed for a run that you launched from here with --on",
        )
        return parser

    def parse(self, name: str, argv: list[str]) -> argparse.Namespace:
        options = self.parser(name).parse_intermixed_args(argv)
        if getattr(options, "job", None):
            options.job = sorted(set(options.job))
        return options


def subcommand(purpose: str, *options: Option) -> Callable[[Serve], Subcommand]:
    return lambda serve: Subcommand(purpose, options, serve)


def option(*names: str, **details: Any) -> Option:
    return lambda parser: parser.add_argument(*names, **details)


def switch(*names: str, help: str | None = None) -> Option:
    return option(*names, action="store_true", help=help)


def one_of(*options: Option) -> Option:
    def add_to(parser: argparse.ArgumentParser) -> None:
        group = parser.add_mutually_exclusive_group()
        for each in options:
            each(group)

    return add_to


def where(parser: argparse.ArgumentParser) -> None:
    group = parser.add_mutually_exclusive_group()
    for name, kind in backends.KINDS.items():
        group.add_argument(*kind.flags, dest="backend", action="store_const", const=name, help=kind.help)
    parser.add_argument(
        "--in",
        dest="inside",
        metavar="NAME",
        help="run in an existing allocation: give the name of one from `hold`, or a Slurm job id",
    )
    size(parser)


def size(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "-n", dest="tasks_per_node", type=int, metavar="N", help="number of ranks (processes) on each node"
    )
    parser.add_argument("--nodes", type=int, metavar="N", help="number of nodes")
    parser.add_argument("-p", dest="partition", metavar="NAME", help="the Slurm partition to submit to")


def backend_of(options: argparse.Namespace) -> str | None:
    """`--in` needs no -g."""
    if options.inside is None:
        return options.backend  # type: ignore[no-any-return]
    return "slurm"


def launcher_overrides(options: argparse.Namespace) -> list[str]:
    """Return the overrides that -n, --nodes and -p are short for."""
    values = {key: getattr(options, key) for key in ("tasks_per_node", "nodes", "partition")}
    return [f"++hydra.launcher.{key}={quoted(value)}" for key, value in values.items() if value is not None]


def is_override(word: str) -> bool:
    """Return whether a word in the place of `resume`'s run is the first of its overrides."""
    return ("=" in word or word.startswith("~hydra.")) and not os.path.exists(word)


def numbers(text: str) -> list[int]:
    """Parse `3`, `0,2` or `4-7`."""
    spans = [[int(bound) for bound in part.split("-", 1)] for part in text.split(",")]
    if any(not 0 <= span[-1] - span[0] < 1_000_000 for span in spans):
        raise ValueError(text)
    return [number for span in spans for number in range(span[0], span[-1] + 1)]


def count(text: str) -> int:
    if not 0 <= int(text) < 1 << 32:
        raise ValueError(text)
    return int(text)


numbers.__name__ = "list of numbers"  # argparse puts this in its messages.

RUN = option("run", nargs="?", help="the run's folder or name (default: the latest run)")
RUNS = option("runs", nargs="*", metavar="run", help="the runs' folders or names (default: the latest run)")
JOBS = option("-j", "--job", type=numbers, action="extend", metavar="N", help="only these jobs, such as 3, 0,2 or 4-7")
JSON = switch("--json", help="print JSON")
LAUNCHER_SETTINGS = option(
    "overrides", nargs="*", metavar="key=value", help="launcher settings, such as hydra.launcher.mem_gb=64"
)
