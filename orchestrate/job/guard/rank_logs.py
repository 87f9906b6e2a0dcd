"""Runs in the guard: its rank's two logs. The rank writes them, and the guard makes that known."""

import contextlib
import os
import time

from orchestrate.job.guard.log_times import LogTimes
from orchestrate.job.guard.scraper import Scraper
from orchestrate.job.messages import Link
from orchestrate.runs import files, hints, metrics
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job
from orchestrate.util import file_descriptors

_SAVE_TIMES_S, _TIMES_SAVED_PER_S = 0.3, 10  # The second limit is for all of a job's ranks together.


class RankLogs:
    def __init__(
        self, run: RunFolder, job: Job, folder: AttemptFolder, rank: int, link: Link, is_distant: bool
    ) -> None:
        """`is_distant` says that the console may read these files from another host."""
        self._link, self._is_distant = link, is_distant
        self._paths = [folder.log(rank, name) for name in ("out", "out" if job.settings.stderr_to_stdout else "err")]
        with link.using_files():
            self.out, self.err = (os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666) for path in self._paths)
        self.times = LogTimes(folder.log(rank, "times"), self._paths, self.sizes)
        self._save_times_every_s = _SAVE_TIMES_S + job.size.ranks / _TIMES_SAVED_PER_S
        self._times_due = 0.0
        self._published = [0, 0]
        self._scraper = None
        if patterns := job.settings.metric_patterns:
            self._scraper = Scraper(
                patterns, self._paths, metrics.file_of(run.metrics(job.number), rank), folder.number
            )

    def sizes(self) -> list[int]:
        """The rank shares these descriptors, so their offsets tell without a word to the file server."""
        return [file_descriptors.offset_of(fd) for fd in (self.out, self.err)]

    def publish(self, is_last: bool = False) -> None:
        """NFS holds written data back for 30 s, unless a descriptor of the file is closed."""
        sizes = self.sizes()
        grown, self._published = [index for index in (0, 1) if sizes[index] != self._published[index]], sizes
        if self._scraper and (grown or is_last):
            with self._link.using_files(), contextlib.suppress(OSError):
                self._scraper.read(to_the_end=is_last)
        if is_last or (self.times.has_news and time.monotonic() >= self._times_due):
            self._times_due = time.monotonic() + self._save_times_every_s
            with self._link.using_files():
                self.times.save()
        if grown and self._is_distant:
            with self._link.using_files(), contextlib.suppress(OSError):
                for index in grown:
                    os.close(os.dup((self.out, self.err)[index]))
            self._link.send(grown=[self._paths[index].name for index in grown])

    def warn(self, text: str) -> None:
        with self._link.using_files(), contextlib.suppress(OSError):
            os.write(self.err, f"warning: {text}\n".encode())

    def last_words(self) -> str:
        with self._link.using_files():
            return hints.last_words(files.tail(self._paths[1], 2000))
