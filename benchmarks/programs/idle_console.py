"""Follows an attempt of 1,024 ranks with 256 open files allowed, and prints the idle console's share of a core."""

import os
import resource
import time

from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.runs import files, records
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.settings import Settings
from orchestrate.util.system import ProcessId

RANKS, me = 1024, ProcessId.own()
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
run = RunFolder(f"wide-{os.getpid()}")
run.create()
run.record.touch()  # The console only checks that it is still there.
attempt = run.attempt(0, 0)
attempt.ranks.mkdir(parents=True)
attempt.growth.touch()
files.write(attempt.record, records.Attempt(time.time(), "0", "0", me, RANKS, "", 0))
for rank in range(RANKS):
    files.write(attempt.of_rank(rank, "placement"), records.Placement(f"node{rank // 8}", [], 0))
    attempt.log(rank, "out").write_text("hello\n"), attempt.log(rank, "err").touch()
began, since = time.monotonic(), []


def measure():
    if not since and time.monotonic() > began + 2:
        since[:] = time.monotonic(), time.process_time()
    elif since and time.monotonic() > since[0] + 10:
        print("figures", 100 * (time.process_time() - since[1]) / (time.monotonic() - since[0]))
        raise SystemExit


job = records.Job(0, [], "0", "local", records.Size(128, 8, 0), Settings(), owner=me)
Follower(run, [job], Screen(), is_sweep=False).follow(measure)
