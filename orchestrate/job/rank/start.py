"""Runs in the process that the guard has just forked: prepares a rank, and chooses between a warm and a cold start."""

import dataclasses
import os
import re
import signal
from dataclasses import dataclass
from pathlib import Path

from orchestrate.job.rank import debugger, warm
from orchestrate.job.rank.program import Assignment, exec_cold, execute
from orchestrate.job.rank.rank import Rank
from orchestrate.job.rank.recorder import Recorder
from orchestrate.job.view import starting
from orchestrate.runs import packages, parentage, starts
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Program, Start
from orchestrate.util import environment, file_descriptors, processes, system
from orchestrate.util.become_rank import BecomeRank


@dataclass(frozen=True)
class Descriptors:
    """The guard has opened these for its rank."""

    out: int
    err: int
    probe: int
    dumps: int


def main(
    run: RunFolder,
    job: Job,
    folder: AttemptFolder,
    number: int,
    env: dict[str, str],
    fds: Descriptors,
    is_scheduled: bool,
) -> int:
    """Return only if the program could not be started."""
    system.redirect(0, os.devnull)
    os.dup2(fds.out, 1)
    os.dup2(fds.err, 2)
    probe = file_descriptors.move_aside(fds.probe)
    dumps = file_descriptors.move_aside(fds.dumps)
    guard = os.getppid()
    inherited = dict(os.environ)
    os.environ.update(env)
    try:
        program = run.launch(job.launch).program()
        os.chdir(program.cwd)
        program, from_environment = _fill_in(run, job, program)
        os.environ.update(from_environment)
        program = dataclasses.replace(program, sys_path=_search_path(program, job, inherited))
        warnings = _check_origins(run, job, folder, program) if number == 0 else []
        if run.copies_for(job):  # The guard has tried that too. If it failed, this raises the same error.
            starting.install([program.target, *program.argv])
        if is_scheduled:
            _ignore_warnings(program)
        own = warm.late_variables() | job.env | from_environment
        assignment = Assignment(run, job, folder, number, program, env, guard, probe, dumps, warnings, list(own))
        reason = starts.ruled_out(job, program) or warm.obstacle(program, own)
        if reason and number == 0:
            starts.note(folder, Start(warm=False, reason=reason))
        if program.runner == "exec":
            _exec_program(program, folder.of_rank(number, "joining"))
        if reason:
            exec_cold(assignment, os.environ, reason)
    except Exception as error:
        Recorder(folder, number, guard).note(error=error)
        return 1
    raise BecomeRank(Rank(assignment, is_warm=True))


def _fill_in(run: RunFolder, job: Job, program: Program) -> tuple[Program, dict[str, str]]:
    """Return the program with a script's final arguments, and those values of `env_set` that no record may hold."""
    if program.kind != "script":  # Hydra itself sets those variables, just before the task.
        return program, {}
    job_dir = os.environ[environment.JOB_DIR]
    os.makedirs(job_dir, exist_ok=True)
    if not (job.late_env or any("${" in argument for argument in program.argv)):
        return program, {}
    from orchestrate.job.rank import hydra_job

    config = hydra_job.load_config(run, job)[0]
    values = hydra_job.env_set(config, job.late_env)
    return dataclasses.replace(program, argv=hydra_job.fill(program.argv, config, job_dir)), values


def _search_path(program: Program, job: Job, inherited: dict[str, str]) -> list[str]:
    """Return the launcher's path, as far as it holds for this Python and for the job's own PYTHONPATH."""
    path = program.sys_path
    before = _python_path(inherited)
    now = _python_path(dict(os.environ))
    if now != before:
        path = [path[0], *now, *(entry for entry in path[1:] if entry not in before)]
    is_same_python = os.path.dirname(os.__file__) in program.python_folders or not program.python_folders
    if is_same_python and not (job.settings.python or job.settings.wrapper):
        return path
    launchers = tuple(folder + os.sep for folder in program.python_folders)
    return [*(entry for entry in path if not (entry + os.sep).startswith(launchers)), *processes.own_search_path()]


def _python_path(env: dict[str, str]) -> list[str]:
    if not env.get("PYTHONPATH"):
        return []
    return [os.path.abspath(entry) for entry in env["PYTHONPATH"].split(os.pathsep)]


def _check_origins(run: RunFolder, job: Job, folder: AttemptFolder, program: Program) -> list[str]:
    """Fail if the job's parent has changed. Record the packages, and return a warning if those have."""
    if problem := parentage.problem(job):
        raise RuntimeError(problem)
    earlier = packages.of_attempts(run, job)[:1]
    now = packages.installed(program.sys_path)
    packages.record(folder, now)
    is_launchers_python = not (job.settings.python or job.settings.wrapper or program.runner == "exec")
    if not (earlier and is_launchers_python):
        return []
    if changes := packages.described(earlier[0], now):
        return [f"packages have changed since it was launched: {changes}"]
    return []


def _ignore_warnings(program: Program) -> None:
    """Slurm may send its warning to every process of the job, and that would end each one that never asked for it.

    Children inherit an ignored signal, and any of them can still set a handler. Only a shell cannot.
    """
    if program.runner == "exec":
        with open(program.target, "rb") as file:
            if re.search(rb"(?s)\A#!.*\btrap\b.*USR[12]", file.read(1 << 20)):
                return
    for signum in (signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, signal.SIG_IGN)


def _exec_program(program: Program, joining: Path) -> None:
    joining.touch()  # We will not see whether it joins the other ranks.
    os.environ.setdefault("PYTHONBREAKPOINT", f"{debugger.__name__}.set_trace")
    execute(program)
