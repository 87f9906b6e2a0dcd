"""What `--into` and `--from` take over from an earlier job: its program, its overrides and Hydra's own keys."""

import argparse
import os
import pickle
import re
import sys
from dataclasses import replace
from typing import Any

from orchestrate.launch import claim
from orchestrate.launch.request import APP, SCRIPT, LaunchRequest, Target
from orchestrate.runs import find, provenance
from orchestrate.runs.folder import LaunchFolder, RunFolder, shown
from orchestrate.runs.records import Job, Program
from orchestrate.util.configs import key_of, quoted
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered, plain

_OF_ONE_COMMAND = re.compile(
    r"\+*hydra(\.sweep\.dir=|\.mode=|[./]sweeper|\.launcher\.(detach|dry_run)=|/launcher=(orchestrate|submitit)_)"
)


def model_of(request: LaunchRequest) -> tuple[RunFolder, Job]:
    """Return the job that the launch takes after: the parent, or else the first of the search or of the run."""
    if request.branch.jobs:
        return find.job_in(request.branch.jobs[0])
    run = find.find(request.into)
    run.require_jobs()
    return run, next((job for job in run.jobs() if job.trial is not None or not request.search), run.job(0))


def repeated(request: LaunchRequest) -> list[tuple[RunFolder, Job]]:
    """Return a job for each point of the run under `--repeat`. The first is that of `model_of`."""
    run = find.find(request.into)
    typed = set(map(key_of, request.overrides))
    points: dict[object, Job] = {}
    for job in run.jobs():
        others = tuple(override for override in job.overrides if key_of(override) not in typed)
        points.setdefault((others, job.parent, job.launch), job)
    return [(run, job) for job in points.values()]


def with_program(request: LaunchRequest) -> LaunchRequest:
    """Return the request with its run's name and, unless it names one, with the earlier job's program."""
    into = find.find(request.into) if request.into else None
    if into:  # The first command may be typed again as it was, with its --name or its hydra.sweep.dir.
        others = [override for override in request.overrides if key_of(override) != "hydra.sweep.dir"]
        request = replace(request, overrides=[*others, f"hydra.sweep.dir={quoted(str(into.path))}"])
    request = replace(request, into=str(into.path) if into else None)
    # A name may soon mean the new run, and a relative path another folder.
    folders = [str(find.dir_of(run, job, run.attempts_of(job))) for run, job in map(find.job_in, request.branch.jobs)]
    request = replace(request, branch=replace(request.branch, jobs=list(dict.fromkeys(folders))))
    run, job = model_of(request)
    run.require_ours()
    for other in request.branch.jobs[1:]:
        _require_alike(request, (run, job), find.job_in(other))
    if request.repeats:
        for other_job in {each.launch: each for _, each in repeated(request)}.values():
            _require_alike(request, (run, job), (run, other_job))
    if request.target.same_code:
        request = replace(request, target=replace(request.target, snapshot=str(_code_of(run, job).path)))
    program = run.launch(job.launch).program()
    request = replace(
        request, name=into.read().name if into else request.name or f"{run.read().name[:190]}-{job.number}"
    )
    if not request.target.is_built_in:
        return request
    if os.path.isdir(program.cwd) and not os.path.samefile(program.cwd, "."):
        consequence = "Relative paths lead there. To work here, name the program"
        print(f"warning: working in {plain(program.cwd)}, as that run did. {consequence}", file=sys.stderr)
        request = replace(request, experiment=request.experiment and os.path.abspath(request.experiment))
        os.chdir(program.cwd)
    if program.kind == "function" and program.target != program.cwd:
        raise Refused(f"{run} was launched from a notebook or a test. Name its program with --app.")
    return replace(request, target=_same_target(request.target, program))


def _same_target(asked: Target, program: Program) -> Target:
    """Return the earlier program, with its arguments unless the request has its own."""
    if program.kind == "script":
        arguments = asked.arguments or program.argv
        return replace(asked, kind=program.runner or SCRIPT, name=program.target, arguments=arguments)
    if program.kind != "function":
        asked = replace(asked, kind=APP, name=program.target)
    flags = _config_flags(program) | asked.hydra_flags
    return replace(asked, arguments=asked.arguments or program.arguments, hydra_flags=flags)


def _code_of(run: RunFolder, job: Job) -> LaunchFolder:
    """Return the folder with the code that the job has run, or refuse where that is not certain."""
    launch = run.launch(job.launch)
    whose = f"job {job.number} of {run}"
    if (found := launch.with_code()) is None:
        commit = f" Its launch had the commit {commit}." if (commit := run.read().git_commit) else ""
        raise Refused(f"{whose} has no copy of its code.{commit} Leave out --same-code to take today's.")
    before = provenance.recorded(launch).files
    now = provenance.checksums(provenance.copies(launch))
    if edited := [name for name in before if now.get(name) != before[name]]:
        raise Refused(
            f"the copy of {edited[0]} in {shown(found.code)} has changed. Restore it, or leave out --same-code."
        )
    if job.first_attempt and not (job.use_snapshot and (found == launch or launch.program().is_resumption)):
        print(f"warning: {whose} was resumed with later code. This is the code that it began with", file=sys.stderr)
    return found


def _require_alike(request: LaunchRequest, *models: tuple[RunFolder, Job]) -> None:
    """One launch has one program, and one set of Hydra's own keys."""
    traits = []
    for run, job in models:
        run.require_ours()
        program = run.launch(job.launch).program()
        own = {
            "Hydra's settings, such as -n": sorted(
                word for word in _hydras_keys(run, job) if key_of(word) not in map(key_of, request.overrides)
            )
        }
        if request.target.is_built_in:
            own["program"] = [program.cwd, program.target, *_config_flags(program).values()]
            arguments = program.argv if program.kind == "script" else program.arguments
            own["arguments"] = request.target.arguments or arguments
        if request.target.same_code:
            own["code"] = sorted(map(str, provenance.recorded(run.launch(job.launch)).files.items()))
        traits.append(own)
    for name in (name for name in traits[0] if traits[0][name] != traits[1][name]):
        if request.repeats:
            jobs = numbered("job", [job.number for _, job in models])
            raise Refused(f"{jobs} differ in their {name}, and a launch has one for all. Give the one to repeat with.")
        raise Refused(f"the jobs of --from differ in their {name}. Launch one of them, and add the other with --into.")


def _for_hydra(program: Program) -> list[str]:
    return program.argv[len(program.arguments) :]


def _config_flags(program: Program) -> dict[str, Any]:
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False)
    for name in ("name", "path", "dir"):
        parser.add_argument(f"-c{name[0]}", f"--config-{name}", dest=f"config-{name}")
    return {name: value for name, value in vars(parser.parse_known_args(_for_hydra(program))[0]).items() if value}


def inherited_overrides(request: LaunchRequest) -> list[str]:
    """Return the overrides that hold unless the command has its own for the same key."""
    run, job = model_of(request)
    found = _hydras_keys(run, job)
    if request.branch.jobs or request.repeats:
        found += job.overrides
    elif request.search and (search := run.search()):
        found += search.overrides
    return [
        *found,
        claim.default_folder(request.run_name()),
    ]  # A folder that the config names would be the parent's own.


def _hydras_keys(run: RunFolder, job: Job) -> list[str]:
    program = run.launch(job.launch).program()
    if program.kind == "script":
        from omegaconf import OmegaConf

        config = pickle.loads(run.job_config(job.number).read_bytes())[0]
        given: Any = OmegaConf.to_container(config.hydra.overrides.hydra)
        given = [word for word in given if key_of(word) != "hydra.job.name"]
    else:
        given = [word for word in _for_hydra(program) if re.match(r"[+~]*hydra[./]", word)]
    return [word for word in given if not _OF_ONE_COMMAND.match(word)]
