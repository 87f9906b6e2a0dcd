import os
import socket
from concurrent.futures import ThreadPoolExecutor

from orchestrate.job.guard.rank_watch import RankWatch
from orchestrate.job.rank import probe


def test_a_rank_that_reads_no_question_for_long_does_not_block_its_guard():
    ours, theirs = socket.socketpair()
    watch = RankWatch(os.getpid(), ours.fileno(), dumps=-1)
    with ours, ThreadPoolExecutor() as pool, theirs:
        unanswered = pool.submit(lambda: [watch.ask(probe.QUICK, 0) for _ in range(20_000)])
        assert not any(unanswered.result(60))
        assert set(theirs.recv(20_000)) == set(probe.QUICK)
        answered = pool.submit(watch.ask, probe.FULL, 60)
        assert theirs.recv(20_000) == probe.FULL
        theirs.sendall(b'{"own_cpu": 1.5}\n')
        assert answered.result(60) == {"own_cpu": 1.5}
