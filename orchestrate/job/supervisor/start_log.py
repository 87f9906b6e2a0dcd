"""Runs in the supervisor: what a wrapper, srun or a dying guard has said, which is in no rank's log."""

import os
import textwrap
from dataclasses import replace
from pathlib import Path

from orchestrate.runs import files
from orchestrate.runs.records import Verdict
from orchestrate.util import file_descriptors

_STDERR = 2


class StartLog:
    """They inherit our stderr. That is the queue's log or the batch script's, which earlier attempts have used too."""

    def __init__(self) -> None:
        self._start = os.fstat(_STDERR).st_size

    def quoted_in(self, verdict: Verdict) -> Verdict:
        """Add the log's new lines to the verdict on a lost rank, as nothing else says what became of that."""
        if not (verdict.failure and verdict.failure.kind == "lost"):
            return verdict
        path = Path(file_descriptors.path_of(_STDERR))
        if not (said := files.tail(path, start=self._start)):
            return verdict
        quote = f"The last lines of {path}:\n{textwrap.indent(said, '  ')}"
        return replace(verdict, detail=f"{verdict.detail}\n{quote}".lstrip("\n"))
