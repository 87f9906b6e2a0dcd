"""What `--dry-run` prints."""

import shlex
import sys

from orchestrate.console import tables
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job


def show(run: RunFolder, jobs: list[Job], arguments: list[list[str]]) -> None:
    rows = [
        [str(job.number), " ".join(job.overrides), str(job.size), job.dir, shlex.join(words)]
        for job, words in zip(jobs, arguments, strict=True)
    ]
    print(f"{len(jobs)} job(s) in {run}; nothing was started")
    print(tables.render([["job", "overrides", "size", "folder", "arguments"], *rows], sys.stdout))
    if jobs[0].backend == "slurm":
        from orchestrate.backends.slurm import submit

        for group, script in submit.scripts(run, jobs):
            print(f"\nThe batch script for {len(group)} job(s), from job {group[0].number} on:\n{script}")
