"""Interrupts or kills generated programs at random places, and compares each with its unbroken run.

The training checks run in all but the plain run, and must find nothing.

python tests/stopped_fits.py FOLDER FIRST_SEED COUNT [STRIDE]

Importing the frameworks takes far longer than a case, so each rank is forked from this process.
Without arguments, it runs the attempts that it reads from its input, for the tests.
"""

import contextlib
import gc
import importlib
import json
import os
import random
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections import Counter
from pathlib import Path

os.environ |= {"OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": "", "GLOO_SOCKET_IFNAME": "lo", "HF_HUB_OFFLINE": "1"}
os.environ |= {"TOKENIZERS_PARALLELISM": "false", "HF_HUB_DISABLE_TELEMETRY": "1"}

import numpy
import omegaconf  # noqa: F401
import torch._dynamo
import torch.utils.tensorboard
import transformers.trainer  # noqa: F401
from programs import changing_fits, generated_fits, model_families, private_names, resumed_fits, special_fits

from orchestrate.checks import interface as checks
from orchestrate.integrations import interface
from orchestrate.runs import metrics
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Size
from orchestrate.runs.settings import Settings
from orchestrate.util import caveats, environment, patching
from orchestrate.util.clock import REAL_TIME

STARTS_AGAIN = ("no new step to save", "starts again from step 0")


class BecomeRank(BaseException):
    """A forked rank runs its program from the top of this file, since the loops here are not the program's."""


def become_release(checkout, folder, ranks, frameworks):
    """Have `import orchestrate` give an earlier release. With `frameworks` that must be 6a3dd21, which patches them."""
    for name in [name for name in sys.modules if name.partition(".")[0] == "orchestrate"]:
        del sys.modules[name]
    sys.path.insert(0, checkout)
    assert importlib.import_module("orchestrate").__file__.startswith(checkout)
    if frameworks:

        def old(name):
            return importlib.import_module(f"orchestrate.{name}")

        records = old("runs.records")
        job = records.Job(0, [], ".", "local", records.Size(1, ranks, 0), old("runs.settings").Settings())
        old("frameworks.attach").attach(
            old("runs.folder").RunFolder(folder), job, old("rank.import_hooks").after_import
        )


def rank_main(folder, parts, attempt, stop_at, frameworks):
    run = RunFolder(folder)
    rank = os.environ["RANK"]
    os.chdir(folder)
    log = os.open(f"{attempt}.{rank}.log", os.O_WRONLY | os.O_CREAT)
    os.dup2(log, 1)
    os.dup2(log, 2)
    os.environ |= {environment.JOB_DIR: str(folder), environment.METRICS: str(run.metrics(0))}
    os.environ |= {environment.ATTEMPT: str(attempt), environment.CHECK_RESUME: str(parts.get("check_resume", True))}
    os.environ |= parts.get("env", {})
    run.metrics(0).mkdir(parents=True, exist_ok=True)
    torch.seed()
    numpy.random.seed()
    job = Job(
        0, [], ".", "local", Size(1, parts["ranks"], 0), Settings(frameworks=frameworks), launch=parts.get("launch", 0)
    )
    if "release" in parts:
        become_release(parts["release"], folder, parts["ranks"], frameworks)
    else:
        interface.attach(run, job, patching.after_import)
        if frameworks:
            checks.attach(job)
    generated_fits.Stopper.at = stop_at
    generated_fits.Stopper.crashes = parts.get("crashes", False)
    program = model_families.program if "case" in parts else generated_fits.program
    if "special" in parts:
        programs = vars(special_fits) | vars(resumed_fits) | vars(changing_fits) | vars(private_names)
        program = programs[parts["special"]]
    outcome = {"result": None, "error": None}
    try:
        outcome["result"] = program(parts)
    except SystemExit:
        pass
    except Exception as error:
        traceback.print_exc()
        outcome["error"] = f"{type(error).__name__}: {error}"
    if not outcome["error"]:
        checks.conclude()
    outcome |= {"warnings": caveats.so_far(), "passes": generated_fits.Stopper.passes}
    Path(f"{attempt}.{rank}.json").write_text(json.dumps(outcome))


def run_attempt(folder, parts, attempt=0, stop_at=None, frameworks=True):
    """Return rank 0's outcome, with the results and the warnings of all ranks."""
    folder.mkdir(parents=True, exist_ok=True)
    with socket.create_server(("127.0.0.1", 0)) as server:
        env = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": server.getsockname()[1], "TORCHELASTIC_RUN_ID": 0}
    env |= {"WORLD_SIZE": parts["ranks"], "LOCAL_WORLD_SIZE": parts["ranks"], "GROUP_RANK": 0, "GROUP_WORLD_SIZE": 1}
    pids = []
    reports = Path(tempfile.mkdtemp())
    for rank in range(parts["ranks"]):
        (reports / str(rank)).mkdir()
        sys.stdout.flush()
        pid = os.fork()
        if pid == 0:
            os.setpgrp()
            signal.alarm(200)
            os.environ |= {name: str(value) for name, value in (env | {"RANK": rank, "LOCAL_RANK": rank}).items()}
            os.environ[environment.SOCKETS] = str(reports / str(rank))
            raise BecomeRank(folder, parts, attempt, stop_at, frameworks)
        pids.append(pid)
    for pid in pids:
        os.waitid(os.P_PID, pid, os.WEXITED | os.WNOWAIT)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(pid, signal.SIGKILL)  # Its loader workers.
        os.waitpid(pid, 0)
    findings = findings_in(reports, parts["ranks"])
    outcomes = [json.loads(path.read_text()) for path in sorted(folder.glob(f"{attempt}.*.json"))]
    if len(outcomes) < parts["ranks"]:
        return {"result": None, "error": None if stop_at and parts.get("crashes") else "it died", "warnings": []}
    warnings = sorted({warning for each in outcomes for warning in each["warnings"]})
    return outcomes[0] | {"warnings": warnings, "findings": findings, "results": [each["result"] for each in outcomes]}


def findings_in(reports, ranks):
    """Do the work of the guards and the supervisor, and remove the folder of reports."""
    folder = AttemptFolder(reports, 0, 0)
    monitor = checks.Monitor(Job(0, [], ".", "local", Size(1, ranks, 0), Settings()), folder, [], REAL_TIME)
    monitor.take((rank, line) for rank in range(ranks) for line in checks.Inbox(str(reports / str(rank))).take())
    monitor.conclude(has_completed=True)
    findings = list(map(str, folder.findings()))
    shutil.rmtree(reports)
    return findings


def history(folder):
    rows = metrics.history(RunFolder(folder).metrics(0))
    rows = [
        (row["step"], {k: v for k, v in row["metrics"].items() if not generated_fits.is_a_timing(k)}) for row in rows
    ]
    return [row for row in rows if row[1]]


def differences(outcome, plain, ignored=()):
    ours = [fit for rank in outcome["results"] for fit in rank]
    theirs = [fit for rank in plain["results"] for fit in rank]
    pairs = zip(ours, theirs, strict=True)
    return [
        name for one, other in pairs for name in other if name not in ignored and str(one[name]) != str(other[name])
    ]


def check(folder, seed, **changes):
    """Return `equal`, `ended before the stop`, or what differs."""
    parts = generated_fits.parts_of(seed, model_families.CASES) | changes
    chance = random.Random(-seed)
    plain = run_attempt(folder / "plain", parts, frameworks=False)
    if plain["error"]:
        return f"DIFFERS, as it fails by itself: {plain['error']}"
    unbroken = run_attempt(folder / "unbroken", parts)
    if unbroken["error"] or differences(unbroken, plain) or unbroken["warnings"]:
        return f"DIFFERS without a stop: {unbroken['error'] or differences(unbroken, plain) or unbroken['warnings']}"
    if unbroken["findings"]:
        return f"DIFFERS by a finding: {unbroken['findings']}"
    stops = [chance.randint(1, plain["passes"]), chance.randint(1, plain["passes"] // 2)][: chance.randint(1, 2)]
    for attempt, stop_at in enumerate([*stops, None]):
        outcome = run_attempt(folder / "stopped", parts, attempt, stop_at)
        if outcome.get("findings"):
            return f"DIFFERS by a finding, stopped at {stops}: {outcome['findings']}"
        if outcome["result"] or outcome["error"]:  # The signal may come too late to stop anything.
            break
        for saved in (folder / "stopped").rglob("checkpoint-*"):
            # A real restart takes seconds. Within one, the Trainer would take these times for a broken clock's.
            os.utime(saved, (saved.stat().st_mtime - 10,) * 2)
    if not outcome["result"] or outcome["warnings"]:
        return f"DIFFERS, stopped at {stops}: {outcome['error'] or outcome['warnings']}"
    said = "".join(path.read_text() for path in (folder / "stopped").glob("*.0.log"))
    if "job runs without" in said:
        return f"DIFFERS by a patch or a check that has failed, stopped at {stops}"
    is_anew = any(words in said for words in STARTS_AGAIN) or said.count("resuming after step") < attempt
    # A Lightning fit that starts again has new versions of its loggers, and its files lie in those.
    ignored = ("files", "tables") if is_anew and parts.get("logger") else ()
    names = differences(outcome, plain, ignored)
    if names:
        return f"DIFFERS in {names}, stopped at {stops}"
    if history(folder / "stopped") != history(folder / "unbroken"):
        return f"DIFFERS in its history, stopped at {stops}"
    if not attempt:
        return "ended before the stop"
    if "resuming after step" in said:
        return "equal"
    return "equal, from step 0"


def main(folder, first, count, stride=1):
    for name in ("datasets", "peft", "trl.trainer.sft_trainer", "trl.trainer.dpo_trainer", "trl.trainer.grpo_trainer"):
        importlib.import_module(name)
    gc.freeze()
    counts = Counter()
    for seed in range(int(first), int(first) + int(count), int(stride)):
        found = check(Path(folder, str(seed)).absolute(), seed)
        counts["DIFFERS" if found.startswith("DIFFERS") else found] += 1
        parts = generated_fits.parts_of(seed, model_families.CASES)
        print(seed, found, parts if found.startswith("DIFFERS") else "", flush=True)
    print(json.dumps(counts))
    return bool(counts["DIFFERS"])


def serve():
    for request in map(json.loads, sys.stdin):
        folder = Path(request.pop("folder"))
        answer = check(folder, **request) if "seed" in request else run_attempt(folder, **request)
        print("answer", json.dumps(answer), flush=True)


if __name__ == "__main__":
    gc.freeze()  # The frameworks collect garbage, which would copy this whole process into each rank.
    try:
        sys.exit(main(*sys.argv[1:]) if sys.argv[1:] else serve())
    except BecomeRank as become:
        arguments = become.args
    try:
        rank_main(*arguments)
    except BaseException:
        traceback.print_exc()
    finally:
        sys.stdout.flush()
        os._exit(0)
