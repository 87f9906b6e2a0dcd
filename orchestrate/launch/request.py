"""What the command and the Python API ask for. The Hydra plugin asks for a launch with nothing but a backend."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from orchestrate.util.errors import Refused

PRUNERS = ("halving", "median", "none")
BUILT_IN = "built-in"
APP = "app"
SCRIPT = "script"
MODULE = "module"
EXEC = "exec"
_OLDEST_OPTUNA = 4


@dataclass(frozen=True)
class Target:
    """The program to run: conf/, or what `--app`, `--script`, `--module` or `--exec` names."""

    kind: str = BUILT_IN
    name: str = ""
    arguments: list[str] = field(default_factory=list)  # The words after `--`.
    hydra_flags: dict[str, str | bool] = field(default_factory=dict)  # Keyed as in `config-name`.
    same_code: bool = False
    snapshot: str | None = None  # The folder of an earlier launch, whose code takes the place of today's.

    @property
    def is_built_in(self) -> bool:
        return self.kind == BUILT_IN

    @property
    def is_app(self) -> bool:
        return self.kind == APP

    @property
    def is_script(self) -> bool:
        """Return whether the program knows nothing of Hydra."""
        return self.kind in (SCRIPT, MODULE, EXEC)


@dataclass(frozen=True)
class BranchRequest:
    """`--from` and `--continue`."""

    jobs: list[str] = field(default_factory=list)
    continues: bool = False


@dataclass(frozen=True)
class StageRequest:
    """`--after`, and `--each` with `--top` and `--by`."""

    after: str | None = None
    each: str | None = None
    top: int | None = None
    by: str | None = None
    awaited: list[str] = field(default_factory=list)  # Runs that have yet to complete. With any, the launch waits.
    folder: str | None = None  # The run folder of a stage whose wait is over.

    @property
    def runs(self) -> list[str]:
        return [run for run in (self.after, self.each) if run is not None]


@dataclass(frozen=True)
class ResumeRequest:
    run: str | None
    backend: str | None = None
    overrides: list[str] = field(default_factory=list)
    jobs: list[int] | None = None
    current_code: bool = False
    detach: bool = False
    inside: str | None = None


@dataclass(frozen=True)
class SearchRequest:
    """`--search`. What is left out comes from the search that it adds to, or has its default."""

    trials: int
    maximize: str | None = None
    minimize: str | None = None
    pruner: str | None = None
    seed: int | None = None
    resume: ResumeRequest | None = None  # The `resume` for which an earlier search is taken up.


class PlanIsReady(SystemExit):
    """Ends a launch under `--dry-run --json`. The plan is printed once nothing else can write to stdout."""

    def __init__(self, plan: dict[str, Any]) -> None:
        super().__init__(0)
        self.plan = plan


@dataclass(frozen=True)
class Origin:
    """The laptop that a launch has come from, under `--on`. The paths are the host's."""

    git_commit: str | None = None
    git_dirty: bool | None = None
    diff: str = ""
    sent: list[str] = field(default_factory=list)  # Files that a later launch may replace.
    answer: str = ""  # The file to which the run's folder is to be written.


@dataclass(frozen=True)
class LaunchRequest:
    backend: str
    overrides: list[str] = field(default_factory=list)
    target: Target = Target()
    experiment: str | None = None
    name: str | None = None
    command: list[str] = field(default_factory=list)  # The words as typed, for the run's record.

    detach: bool = False
    dry_run: bool = False
    as_json: bool = False  # How a dry run prints its plan.
    debug_job: int | None = None
    inside: str | None = None  # The allocation that `--in` names.
    holds: bool = False  # The launch is `hold`'s, and gets an allocation in place of a job.

    into: str | None = None  # The run to grow.
    repeats: bool = False  # Each point of that run is launched again, with the overrides on top.
    branch: BranchRequest = BranchRequest()
    stage: StageRequest = StageRequest()
    search: SearchRequest | None = None
    origin: Origin | None = None

    @property
    def only_shows(self) -> bool:
        """Return whether Hydra will print something in place of a launch."""
        return bool(self.target.hydra_flags.keys() & {"help", "hydra-help", "cfg", "info"})

    @property
    def is_detached(self) -> bool:
        """Return whether the command will return while the run is live, and print its folder."""
        return self.detach and not (self.dry_run or self.only_shows)

    @property
    def takes_after_a_job(self) -> bool:
        return bool(self.into or self.branch.jobs)

    @property
    def earlier_runs(self) -> list[str]:
        """Return the words that name the runs and jobs which the launch builds on."""
        into = [self.into] if self.into else []
        return [*into, *self.branch.jobs, *self.stage.runs]

    def run_name(self) -> str:
        if self.name:
            return self.name
        if self.target.kind == MODULE and not self.experiment:
            return self.target.name
        return Path(self.experiment or self.target.name or "train").stem

    def check(self) -> None:
        """Refuse options that do not go together."""
        branch = self.branch
        if branch.continues and not branch.jobs:
            raise Refused("--continue goes with --from JOB. To resume a run as it was, use `resume`.")
        if self.target.same_code and not (self.target.is_built_in and self.takes_after_a_job):
            raise Refused(
                "--same-code takes the program of --from JOB or --into RUN. Give one of these, and no program."
            )
        if self.debug_job is not None and (self.earlier_runs or self.search):
            raise Refused("--debug runs one job by itself. Leave out --into, --from, --search, --after and --each.")
        if self.repeats and (not self.into or branch.jobs or self.stage.each or self.search):
            raise Refused("--repeat runs a run's configs again. Give it --into RUN, and no --from, --each or --search.")
        self._check_stage()
        if self.search:
            self._check_search(self.search)

    def _check_stage(self) -> None:
        stage = self.stage
        if stage.each and self.branch.jobs:
            raise Refused("--each and --from both choose the parents. Give only one of them.")
        keeps_the_best = stage.top is not None or stage.by
        if keeps_the_best and not (stage.each and stage.by and (stage.top or 0) > 0):
            raise Refused("to keep the best K jobs of a run, write --each RUN --top K --by METRIC, with K from 1.")

    def _check_search(self, search: SearchRequest) -> None:
        import importlib.metadata

        if self.stage.each or len(self.branch.jobs) > 1:
            raise Refused("a search has one parent at most. Give it one --from, and no --each.")
        if not search.resume and search.trials < 1:
            raise Refused(f"--search is {search.trials}. Give it 1 trial or more.")
        try:
            version = int(importlib.metadata.version("optuna").partition(".")[0])
        except importlib.metadata.PackageNotFoundError:
            version = 0
        if version < _OLDEST_OPTUNA:
            raise Refused(
                f"a search needs Optuna {_OLDEST_OPTUNA} or later. Install the extra: pip install '.[search]'"
            )


def hold_request(name: str | None, overrides: list[str], config_dir: str | None, command: list[str]) -> LaunchRequest:
    """A hold is composed as the built-in task is, so it has a GPU for each rank, and takes `site=NAME`."""
    if name and name.replace("_", "").isdecimal():
        raise Refused(f"--in would read {name!r} as the id of a Slurm job. Give the hold a name with a letter in it.")
    target = Target(hydra_flags={"config-dir": config_dir} if config_dir else {})
    overrides = [*overrides, "hydra.launcher.snapshot=false"]
    return LaunchRequest("slurm", overrides, target, name=name or "hold", command=command, detach=True, holds=True)
