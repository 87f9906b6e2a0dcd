"""Runs in a service's guard: the service's one log, which has its stdout and its stderr in their true order."""

import contextlib
import os
import time

from orchestrate.job.guard.rank_logs import LogTimes
from orchestrate.job.messages import Link
from orchestrate.runs import files, hints
from orchestrate.runs.folder import AttemptFolder
from orchestrate.util import file_descriptors

_PUBLISH_S = 0.3


class ServiceLog:
    def __init__(self, folder: AttemptFolder, label: str, link: Link) -> None:
        self._link = link
        self.path = folder.service_log(label)
        self.descriptor = os.open(self.path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        self.times = LogTimes(folder.service_log(label, "times"), [self.path], self._sizes)
        self._due_at = 0.0

    def _sizes(self) -> list[int]:
        return [file_descriptors.offset_of(self.descriptor)] * 2

    def publish(self, is_last: bool = False) -> None:
        if not (is_last or (self.times.has_news and time.monotonic() >= self._due_at)):
            return
        self._due_at = time.monotonic() + _PUBLISH_S
        self.times.save()
        with contextlib.suppress(OSError):
            os.close(os.dup(self.descriptor))  # NFS holds written data back until a descriptor is closed.
        self._link.send(grown=[self.path.name])

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            os.write(self.descriptor, f"warning: {text}\n".encode())

    def last_lines(self) -> str:
        return hints.last_words(files.tail(self.path, 200))
