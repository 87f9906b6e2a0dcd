"""Tells which runs the words of a command mean, without asking any host. A plain local `status` imports this."""

import argparse
import contextlib
import itertools
import os
from pathlib import Path

from orchestrate.launch import sources
from orchestrate.remote.copy_state import UNANSWERED, home_of
from orchestrate.runs import files, find
from orchestrate.runs.folder import MARKER, RunFolder


def is_local(argv: list[str], options: argparse.Namespace) -> bool:
    """Return whether a subcommand plainly names only runs of this machine. In doubt, `run_subcommand` decides."""
    if options.on is not None or not ("run" in options or "runs" in options):
        return False
    try:
        if files.listing(sources.project_of(Path.cwd()) / UNANSWERED):
            return False
    except OSError:  # The working directory is gone, or closed to us.
        return False
    for word in words_of(options):
        runs = find.matching(word)
        if not runs or runs[0].is_copy():
            return False
    return not any(run.is_copy() for run in runs_taken_by_flags(argv))


def words_of(options: argparse.Namespace) -> list[str | None]:
    """Return a subcommand's words for runs. None means the latest."""
    if "run" in options:
        return [options.run]
    return options.runs or [None]


def runs_taken_by_flags(argv: list[str]) -> list[RunFolder]:
    """Two flags take the word after them, which may have been meant as a run. The subcommand itself decides that."""
    taken = [word for flag, word in itertools.pairwise(argv) if flag in ("--group", "--smooth")]
    return [run for word in taken for run in find.matching(word)[:1]]


def named(word: str | None) -> RunFolder | None:
    """Return the run that a word means, which may also be a copy's folder on its host."""
    if runs := find.matching(word):
        return runs[0]
    if word and os.path.isabs(word):
        for run in find.recent():
            with contextlib.suppress(files.Damaged):
                home = home_of(run)
                if home and home.path == os.path.normpath(word):
                    return run
    return None


def holding(word: str) -> tuple[RunFolder, str] | None:
    """Return the run that a word for a run or a job leads into, and the rest of the word."""
    path = Path(os.path.abspath(word))
    if run := named(word):
        return run, ""
    for above in path.parents:
        if (above / MARKER).exists():
            return RunFolder(above), str(path.relative_to(above))
    head, _, job = word.rpartition("/")
    run = named(head) if head else None
    return (run, job) if run else None
