"""The command line's grammar."""

import argparse

from orchestrate import __version__, backends
from orchestrate.cli.options import Parser, Subcommand, backend_of, launcher_overrides, where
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


def subcommands() -> dict[str, Subcommand]:
    """A launch does not call this, as importing the subcommands would delay the start of its queue."""
    from orchestrate.cli import attach, holding, init, results, subcommands, watching

    modules = (init, watching, results, subcommands, holding, attach)
    found = [each for module in modules for each in vars(module).values()]
    return {each.serve.__name__.removeprefix("do_"): each for each in found if isinstance(each, Subcommand)}


def parse(argv: list[str]) -> argparse.Namespace:
    if argv and argv[0].isalpha() and argv[0] in (known := subcommands()):
        return known[argv[0]].parse(argv[0], argv[1:])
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
        purposes = "".join(f"  {name:8}{subcommand.purpose}\n" for name, subcommand in subcommands().items())
        parser.epilog = f"subcommands (each has its own --help):\n{purposes}\n{_EXAMPLES}"
        parser.print_help()
        parser.exit()
    shows = options.help or options.hydra_help or options.cfg or options.info
    options.overrides += options.repeat
    for word in options.overrides:
        if "=" not in word and not word.startswith("~"):
            hint = did_you_mean(word, subcommands()) if word not in subcommands() else " A subcommand comes first."
            hint = f" To run it, write --app {word} or --script {word}." if word.endswith(".py") else hint
            parser.error(f"'{word}' is neither a subcommand nor an override (key=value).{hint}")
    if not (backend_of(options) or options.debug or shows):
        parser.error("say where to run: -l (this machine), -g (Slurm) or --debug")
    if options.script_args and not (has_own_program or options.into or options.from_jobs):
        parser.error("arguments after -- are for a program of your own, such as --script; write overrides before it")
    if options.debug and (options.detach or options.dry_run):
        parser.error("--debug runs in the foreground; leave out --detach and --dry-run")
    if options.search is None and (options.maximize or options.minimize or options.pruner or options.search_seed):
        parser.error("--maximize, --minimize, --pruner and --search-seed go with --search N")
    if options.json and (shows or not options.dry_run):
        parser.error("--json goes with --dry-run. For a launch's results, use --detach and then `wait --json`")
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
        backend=backend_of(options) or next(iter(backends.KINDS)),
        overrides=[*options.overrides, *launcher_overrides(options)],
        target=target,
        experiment=options.experiment,
        name=options.name,
        command=options.command,
        detach=options.detach,
        dry_run=options.dry_run,
        as_json=options.json,
        debug_job=(options.job or 0) if options.debug else None,
        inside=options.inside,
        into=options.into,
        repeats=bool(options.repeat),
        branch=BranchRequest(options.from_jobs, options.continues),
        stage=StageRequest(options.after, options.each, options.top, options.by),
        search=None if options.search is None else search,
    )


def launch_parser() -> argparse.ArgumentParser:
    parser = Parser(
        command_name(),
        usage="%(prog)s (-l | -g | --debug) [options] [key=value ...]\n       %(prog)s SUBCOMMAND [RUN] [options]",
        description="Launch PyTorch jobs and sweeps, on this machine or on a Slurm cluster.",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        add_help=False,
        allow_abbrev=False,
    )
    parser.set_defaults(subcommand=None)
    parser.add_argument(
        "overrides",
        nargs="*",
        metavar="key=value",
        help="Hydra overrides, such as lr=0.1; a list of values, such as lr=0.1,0.2, makes a job for each",
    )
    parser.add_argument(
        "-h", "--help", action="store_true", help="show this help; with --app, show that program's help"
    )
    parser.add_argument("--version", action="store_true", help="print the installed version")
    where(parser)
    parser.add_argument("--on", metavar="HOST[:DIR]", help="copy the project to HOST over ssh, and launch there")
    parser.add_argument(
        "--debug", action="store_true", help="run one job under pdb; it has one rank unless you give -n or --nodes"
    )
    parser.add_argument("--job", type=int, metavar="N", help="with --debug: which job of the sweep to run (default: 0)")
    parser.add_argument(
        "-c", dest="experiment", metavar="FILE", help="read overrides from an experiment file, one on each line"
    )
    program = parser.add_mutually_exclusive_group()
    program.add_argument(
        "--app",
        metavar="FILE",
        help="run your own @hydra.main program, given as a file or a module, instead of the built-in task",
    )
    program.add_argument("--script", metavar="FILE", help="run any Python script; put its own arguments after --")
    program.add_argument("--module", metavar="NAME", help="like --script, but run a module, as `python -m NAME` does")
    program.add_argument(
        "--exec", metavar="PROGRAM", help="like --script, but run any executable, such as a shell script"
    )
    parser.add_argument("--name", help="name the run, so that subcommands can find it by that name")
    parser.add_argument(
        "--detach",
        action="store_true",
        help="submit the jobs, print the run's folder and return, while the jobs run in the background",
    )
    parser.add_argument("--dry-run", action="store_true", help="list the jobs that would run, without starting them")
    parser.add_argument(
        "--json", action="store_true", help="with --dry-run: print the jobs and their GPU-hours as JSON"
    )
    study = parser.add_argument_group("studies")
    study.add_argument(
        "--into", metavar="RUN", help="add the jobs to an existing run, skipping those that it has already completed"
    )
    study.add_argument(
        "--repeat",
        action="append",
        default=[],
        metavar="KEY=A,B",
        help="with --into: run each of that run's configs again with these values, such as seed=3,4",
    )
    study.add_argument(
        "--from",
        dest="from_jobs",
        action="append",
        default=[],
        metavar="JOB",
        help="run an earlier job's config again, changed by the overrides that you give",
    )
    study.add_argument(
        "--same-code",
        action="store_true",
        help="with --from or --into: use the code of the earlier launch, not the current code",
    )
    study.add_argument(
        "--continue",
        dest="continues",
        action="store_true",
        help="with --from: start with a copy of that job's files, so as to resume from its checkpoints",
    )
    study.add_argument("--after", metavar="RUN", help="wait until RUN has completed, and then start")
    study.add_argument(
        "--each",
        metavar="RUN",
        help=(
            "wait for RUN, and then launch once for each of its completed jobs; in overrides, ${parent_dir} is "
            "that job's folder and ${parent:KEY} a value from its config"
        ),
    )
    study.add_argument("--top", type=int, metavar="K", help="with --each and --by: launch only for the K best jobs")
    study.add_argument(
        "--by",
        metavar="METRIC[:min]",
        help="with --top: rank the jobs by this metric's last value; add :min or :max to say which is best",
    )
    study.add_argument(
        "--search",
        type=int,
        metavar="N",
        help="run a hyperparameter search of N trials over the swept values, and stop weak trials early",
    )
    study.add_argument(
        "--maximize",
        metavar="METRIC",
        help="with --search: the metric to maximize, or `result` for the job's return value",
    )
    study.add_argument("--minimize", metavar="METRIC", help="with --search: the metric to minimize, or `result`")
    study.add_argument(
        "--pruner", choices=PRUNERS, help=f"with --search: how weak trials are stopped early (default: {PRUNERS[0]})"
    )
    study.add_argument(
        "--search-seed", type=int, metavar="N", help="with --search: the random seed for choosing trials (default: 0)"
    )
    hydra = parser.add_argument_group("Hydra's options")
    hydra.add_argument(
        "-cn", "--config-name", metavar="NAME", help="use this primary config instead of the program's default"
    )
    hydra.add_argument(
        "-cp", "--config-path", metavar="DIR", help="read configs from this folder instead of the program's own"
    )
    hydra.add_argument("-cd", "--config-dir", metavar="DIR", help="also look for configs in this folder")
    hydra.add_argument(
        "--cfg", choices=["job", "hydra", "all"], help="print the composed config, without running anything"
    )
    hydra.add_argument("--resolve", action="store_true", help="with --cfg: resolve interpolations before printing")
    hydra.add_argument("--package", help="with --cfg: print only this part of the config")
    hydra.add_argument("--info", nargs="?", const="all", help="print Hydra's search path, defaults list and plugins")
    hydra.add_argument("--hydra-help", action="store_true", help="show Hydra's own help")
    hydra.add_argument(
        "-m", "--multirun", action="store_true", help="accepted, but not needed: every launch can be a sweep"
    )
    return parser
