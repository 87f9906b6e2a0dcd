"""Asks running jobs what their ranks are doing. The supervisor removes a request's file once it has answered."""

import re
import time
from pathlib import Path
from typing import Any

from orchestrate.runs import files
from orchestrate.runs.folder import AttemptFolder

ANSWER_S = 15
_SAMPLE = re.compile(r"(?m)^==== \d{4}-.*\n")
_RANK = re.compile(r"(?m)^== rank (\d+)\n")


def ask(requests: dict[AttemptFolder, Path], text: str, seconds: float) -> dict[AttemptFolder, str | None]:
    """Return None for each job that has answered, and for the others, why not."""
    for request in requests.values():
        files.write_bytes(request, text.encode())
    deadline = time.monotonic() + seconds
    problems: dict[AttemptFolder, str | None] = {}
    for folder, request in requests.items():
        while request.name in folder.names() and not folder.verdict() and time.monotonic() < deadline:
            time.sleep(0.1)
        problems[folder] = None
        if request.name in folder.names():
            problems[folder] = "has ended" if folder.verdict() else "does not answer"
    return problems


def stacks(folders: list[AttemptFolder]) -> list[dict[str, Any]]:
    """Return the jobs of `stacks --json`."""
    sizes = {folder: len(_stacks_text(folder)) for folder in folders}
    jobs = []
    for folder, problem in ask({folder: folder.report_request for folder in folders}, "", ANSWER_S).items():
        job: dict[str, Any] = {"number": folder.job, "error": problem, "report": None, "ranks": [], "file": None}
        if not problem:
            job["report"] = files.read_bytes(folder.report).decode(errors="replace")
            job["ranks"] = _ranks(folder, _stacks_text(folder)[sizes[folder] :])
            job["file"] = str(folder.stacks)
        jobs.append(job)
    return jobs


def _stacks_text(folder: AttemptFolder) -> str:
    """The file has every sample so far, the latest last."""
    return files.read_bytes(folder.stacks).decode(errors="replace") if files.is_listed(folder.stacks) else ""


def _ranks(folder: AttemptFolder, samples: str) -> list[dict[str, Any]]:
    hosts = {rank: place.host for rank, place in folder.placements().items()}
    _, *parts = _RANK.split(_SAMPLE.split(samples)[-1])
    ranks = []
    for number, text in zip(parts[::2], parts[1::2], strict=True):
        stack = None if text.strip() == "no answer" else text.strip("\n")
        ranks.append({"rank": int(number), "host": hosts.get(int(number)), "stack": stack})
    return ranks
