"""The command line's grammar."""

import argparse

from orchestrate import __version__, backends
from orchestrate.cli.options import Parser, Subcommand, launcher_overrides, where
from orchestrate.launch.request import (
    APP,
    BUILT_IN,
    EXEC,
    MODULE,
    PRUNERS,
    SCRIPT,
    BranchRequest,
    LaunchRequest,
    SearchRequest,
    StageRequest,
    Target,
)
from orchestrate.util.words import command_name, did_you_mean

_HYDRAS_FLAGS = ("config-name", "config-path", "config-dir", "cfg", "package", "info", "resolve", "help", "hydra-help")
_EXAMPLES = """examples:
  %(prog)s -l model=cnn optimizer.lr=1e-3,1e-2
  %(prog)s -g --nodes 2 -n 8 --app train.py lr=0.1
  %(prog)s -l -n 2 --script train.py +lr=0.1,0.2 -- --lr '${lr}' --out '${job_dir}'
"""


def _subcommands() -> dict[str, Subcommand]:
    """A launch does not call this, as importing the subcommands would delay the start of its queue."""
    from orchestrate.cli import results, subcommands

    found = [*vars(results).values(), *vars(subcommands).values()]
    return {each.serve.__name__.removeprefix("do_"): each for each in found if isinstance(each, Subcommand)}


def parse(argv: list[str]) -> argparse.Namespace:
    if argv and argv[0].isalpha() and argv[0] in (subcommands := _subcommands()):
        return subcommands[argv[0]].parse(argv[0], argv[1:])
    parser = launch_parser()
    split = argv.index("--") if "--" in argv else len(argv)
    options, unknown = parser.parse_known_intermixed_args(argv[:split])
    has_own_program = options.app or options.script or options.module or options.exec
    if unknown:
        hint = " A program's own arguments follow --." if has_own_program else ""
        parser.error(f"there is no option {unknown[0]}.{hint}")
    if options.version:
        print(__version__)
        parser.exit()
    options.script_args = argv[split + 1 :]
    options.command = argv
    if options.help and not options.app:
        purposes = "".join(f"  {name:8}{subcommand.purpose}\n" for name, subcommand in _subcommands().items())
        parser.epilog = f"subcommands (each has its own --help):\n{purposes}\n{_EXAMPLES}"
        parser.print_help()
        parser.exit()
    shows = options.help or options.hydra_help or options.cfg or options.info
    for word in options.overrides:
        if "=" not in word and not word.startswith("~"):
            hint = did_you_mean(word, _subcommands()) if word not in _subcommands() else " A subcommand comes first."
            hint = f" To run it, write --app {word} or --script {word}." if word.endswith(".py") else hint
            parser.error(f"'{word}' is neither a subcommand nor an override (key=value).{hint}")
    if not (options.backend or options.debug or shows):
        parser.error("say where to run: -l (this machine), -g (Slurm) or --debug")
    if options.script_args and not (has_own_program or options.into or options.from_jobs):
        parser.error("arguments after -- are for a program of your own, such as --script; write overrides before it")
    if options.debug and (options.detach or options.dry_run):
        parser.error("--debug runs in the foreground; leave out --detach and --dry-run")
    if options.search is None and (options.maximize or options.minimize or options.pruner or options.search_seed):
        parser.error("--maximize, --minimize, --pruner and --search-seed go with --search N")
    if options.job is not None and not options.debug:
        parser.error("--job chooses the job for --debug")
    return options


def request_of(options: argparse.Namespace) -> LaunchRequest:
    hydra_flags = {name: getattr(options, name.replace("-", "_")) for name in _HYDRAS_FLAGS}
    search = SearchRequest(options.search, options.maximize, options.minimize, options.pruner, options.search_seed)
    kind = next((kind for kind in (APP, SCRIPT, MODULE, EXEC) if getattr(options, kind)), BUILT_IN)
    target = Target(
        kind,
        name=getattr(options, kind, ""),
        arguments=options.script_args,
        hydra_flags={name: value for name, value in hydra_flags.items() if value},
        same_code=options.same_code,
    )
    return LaunchRequest(
        backend=options.backend or next(iter(backends.KINDS)),
        overrides=[*options.overrides, *launcher_overrides(options)],
        target=target,
        experiment=options.experiment,
        name=options.name,
        command=options.command,
        detach=options.detach,
        dry_run=options.dry_run,
        debug_job=(options.job or 0) if options.debug else None,
        into=options.into,
        branch=BranchRequest(options.from_jobs, options.continues),
        stage=StageRequest(options.after, options.each, options.top, options.by),
        search=None if options.search is None else search,
    )


def launch_parser() -> argparse.ArgumentParser:
    parser = Parser(
        command_name(),
        usage="%(prog)s (-l | -g | --debug) [options] [key=value ...]\n       %(prog)s SUBCOMMAND [RUN] [options]",
        description="Launch PyTorch jobs from Hydra configs.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.set_defaults(subcommand=None)
    parser.add_argument("overrides", nargs="*", metavar="key=value", help="Hydra overrides; a,b makes a sweep")
    parser.add_argument("-h", "--help", action="store_true", help="show this help, or that of the --app")
    parser.add_argument("--version", action="store_true", help="print the installed version")
    where(parser)
    parser.add_argument("--on", metavar="HOST[:DIR]", help="send the project there over ssh, and launch there")
    parser.add_argument("--debug", action="store_true", help="one rank on this terminal, with pdb")
    parser.add_argument("--job", type=int, metavar="N", help="the job of a sweep to debug (default 0)")
    parser.add_argument("-c", dest="experiment", metavar="FILE", help="experiment file: one override a line")
    program = parser.add_mutually_exclusive_group()
    program.add_argument("--app", metavar="FILE", help="a @hydra.main program, or its module, in place of conf/")
    program.add_argument("--script", metavar="FILE", help="any Python program; its arguments follow --")
    program.add_argument("--module", metavar="NAME", help="as --script, for python -m NAME")
    program.add_argument("--exec", metavar="PROGRAM", help="as --script, for a program that is not Python")
    parser.add_argument("--name", help="name the run")
    parser.add_argument("--detach", action="store_true", help="print the run's folder once it is submitted, and return")
    parser.add_argument("--dry-run", action="store_true", help="print the plan, and start nothing")
    study = parser.add_argument_group("studies")
    study.add_argument("--into", metavar="RUN", help="add jobs to that run, and skip those that it has completed")
    study.add_argument(
        "--from",
        dest="from_jobs",
        action="append",
        default=[],
        metavar="JOB",
        help="that job again, with the overrides on top",
    )
    study.add_argument("--same-code", action="store_true", help="with that job's code, not today's")
    study.add_argument("--continue", dest="continues", action="store_true", help="begin with a copy of its files")
    study.add_argument("--after", metavar="RUN", help="start when that run has completed")
    study.add_argument("--each", metavar="RUN", help="once for each of its jobs, with ${parent_dir} and ${parent:KEY}")
    study.add_argument("--top", type=int, metavar="K", help="only for the best K of them")
    study.add_argument("--by", metavar="METRIC[:min]", help="the best have the highest last value, or the lowest")
    study.add_argument("--search", type=int, metavar="N", help="try N points of the sweep, and prune weak ones")
    study.add_argument("--maximize", metavar="METRIC", help="what to search for; `result` is one too")
    study.add_argument("--minimize", metavar="METRIC")
    study.add_argument("--pruner", choices=PRUNERS, help=f"by default {PRUNERS[0]}")
    study.add_argument("--search-seed", type=int, metavar="N", help="by default 0")
    hydra = parser.add_argument_group("Hydra's own")
    hydra.add_argument("-cn", "--config-name", metavar="NAME")
    hydra.add_argument("-cp", "--config-path", metavar="DIR")
    hydra.add_argument("-cd", "--config-dir", metavar="DIR", help="add a folder of configs")
    hydra.add_argument("--cfg", choices=["job", "hydra", "all"], help="print the config")
    hydra.add_argument("--resolve", action="store_true")
    hydra.add_argument("--package")
    hydra.add_argument("--info", nargs="?", const="all")
    hydra.add_argument("--hydra-help", action="store_true")
    hydra.add_argument("-m", "--multirun", action="store_true", help="always on")
    return parser
