"""Writes run folders as finished launches leave them, for tests of what only reads."""

import contextlib
import io
import json
import time

from orchestrate.cli import flags
from orchestrate.runs import files, records
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.settings import Settings


def make_run(name, command=()):
    run = RunFolder(f"outputs/{name}/then")
    run.create()
    files.write(run.record, records.Run(records.FORMAT, name, time.time(), command=list(command)))
    add_launch(run)
    return run


def add_launch(run, checksum="0"):
    launch = run.launch(run.new_launch())
    files.write(launch.record, records.Program("script", "train.py", [], ".", []))
    files.write(launch.provenance, records.Provenance({"train.py": checksum}, {}))


def add_job(run, overrides, history=(), state="completed", **verdict):
    """`history` has a step and a dict of metrics for each call of `orchestrate.log`."""
    record = run.read()
    size = records.Size(1, 1, 0)
    launch = run.launch_numbers()[-1]
    job = records.Job(record.jobs, overrides, str(record.jobs), "local", size, Settings(), launch=launch)
    files.write(run.submission(job.number, 0), job)
    if state == "failed":
        verdict.setdefault("failure", records.Failure(0, "exception", "rank 0 raised ValueError"))
    files.create_folder(
        run.attempt(job.number, 0).path, {"verdict.json": records.Verdict(records.State(state), **verdict)}
    )
    run.metrics(job.number).mkdir(parents=True)
    lines = [json.dumps({"step": step, "metrics": values, "attempt": 0}) + "\n" for step, values in history]
    (run.metrics(job.number) / "0.jsonl").write_text("".join(lines))
    files.write(run.record, vars(record) | {"jobs": record.jobs + 1})


def subcommand(*words):
    """Run a subcommand in this process, and return its stdout."""
    with contextlib.redirect_stdout(io.StringIO()) as out:
        options = flags.parse(list(words))
        options.subcommand(options)
    return out.getvalue()
