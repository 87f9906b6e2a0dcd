"""Runs in the rank: the program's own `wandb.init` continues the job's run, and its scalars become metrics."""

import functools
import inspect
import os
import sys
import time
import urllib.error
import urllib.request
from typing import Any

from orchestrate.integrations.trackers import wandb_steps
from orchestrate.integrations.trackers.job_runs import JobRuns, describe
from orchestrate.training import metrics
from orchestrate.util import caveats, configs, environment, patching

_STEP_NAMES = ("train/global_step", "trainer/global_step", "global_step", "step")


def install(runs: JobRuns, is_first_rank: bool) -> None:
    wandb = sys.modules["wandb"]
    init = functools.partial(_init, runs, is_first_rank)
    patching.wrap_all([(wandb, "init", init), (sys.modules["wandb.sdk.wandb_run"].Run, "log", _log)])
    wandb_steps.install()
    if os.environ.get(environment.ATTEMPT, "0") != "0":
        patching.wrap_all([(sys.modules["wandb.sdk.wandb_config"].Config, "_sanitize", _allow_change)])


def open_run(init: Any, runs: JobRuns, options: dict[str, Any]) -> Any:
    """Call `init`. Where W&B does not answer or has no key, the run is opened offline."""
    problem: Exception | None = _connection_error(options)
    if problem is None:
        try:
            run = init(**options)
        except sys.modules["wandb"].Error as error:
            problem = error
            sys.modules["wandb"].teardown()  # W&B's service would keep the id for the run that failed to open.
    if problem:
        run = init(**options | {"mode": "offline"})  # If the arguments are at fault, this raises too.
        caveats.warn(f"W&B is not available, so this attempt logs offline. `wandb sync` sends it ({describe(problem)})")
    wandb_steps.follow(run, runs.step_count(run.id))
    if runs.overrides:  # Under a key of their own they cannot clash with what the program adds later.
        run.config.setdefaults({"overrides": runs.overrides})
    return run


def _connection_error(options: dict[str, Any]) -> OSError | None:
    """Try the server first. Once an older W&B has failed to reach it, its service never ends, and nor does the job."""
    given = options.get("settings") or {}
    if not isinstance(given, dict):
        given = given.model_dump(exclude_unset=True)
    settings = sys.modules["wandb"].setup().settings.model_dump() | given
    has_own_proxy = settings.get("http_proxy") or settings.get("https_proxy")
    if (options.get("mode") or settings["mode"]) not in ("online", "run") or has_own_proxy:
        return None
    deadline = time.monotonic() + settings["init_timeout"]
    while True:
        try:
            urllib.request.urlopen(f"{settings['base_url']}/healthz", timeout=settings["init_timeout"]).close()
        except OSError as error:
            has_answered = isinstance(error, urllib.error.HTTPError) or "CERTIFICATE" in str(error)
            if has_answered:
                return None
            if time.monotonic() > deadline:
                return error
            time.sleep(1)
        else:
            return None


def _init(runs: JobRuns, is_first_rank: bool, original: Any, *args: Any, **kwargs: Any) -> Any:
    options = inspect.signature(original).bind(*args, **kwargs).arguments
    if not is_first_rank:
        if _given(options, "mode", "mode") != "shared" and os.environ.get("WANDB_MODE") != "shared":
            options["mode"] = "disabled"
        return original(**options)
    runs.note_program_reports()
    if _chooses_its_own_run(runs, options):
        if os.environ.get("WANDB_RUN_ID") == runs.id_to_give(0):
            del os.environ["WANDB_RUN_ID"]
            if not _given(options, "id", "run_id") or options.get("fork_from") or options.get("resume_from"):
                os.environ.pop("WANDB_RESUME", None)
        return open_run(original, runs, options)
    name = _given(options, "name", "run_name")
    place = runs.place_for(name)
    options["id"] = runs.id_to_give(place)
    run = open_run(original, runs, options)
    if run.id == options["id"]:  # Otherwise W&B has returned the run that was open already.
        runs.note_opened(place, run.id, name)
    return run


def _allow_change(original: Any, config: Any, key: str, value: Any, allow_val_change: object = None) -> Any:
    """A resumed run has its earlier config, and W&B raises if a value changes, as a checkpoint's path does."""
    return original(config, key, value, allow_val_change=True)


def _chooses_its_own_run(runs: JobRuns, options: dict[str, Any]) -> bool:
    if os.environ.get("WANDB_RUN_ID") != runs.id_to_give(0) or options.get("resume") in (False, "never"):
        return True
    return bool(_given(options, "id", "run_id") or options.get("fork_from") or options.get("resume_from"))


def _given(options: dict[str, Any], argument: str, setting: str) -> Any:
    settings = options.get("settings")
    if options.get(argument):
        return options[argument]
    if isinstance(settings, dict):
        return settings.get(setting)
    return getattr(settings, setting, None)


def _log(original: Any, run: Any, data: Any, step: int | None = None, *args: Any, **kwargs: Any) -> None:
    original(run, data, step, *args, **kwargs)
    values = configs.flatten(data)
    if step is None:  # W&B's own count starts again in an offline run, so it is not taken.
        name = next((name for name in _STEP_NAMES if isinstance(values.get(name), int)), None)
        step = values.pop(name) if name else None
    metrics.record(step, values)
