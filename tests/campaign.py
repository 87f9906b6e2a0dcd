"""The fault campaign: sweeps of the built-in task, hit by faults at random moments.

All is checked after each command. The sweep is then resumed, into the next faults, until it is complete, and must
end with the weights of an undisturbed one.

    python tests/campaign.py --faults 1000 [--seed N] [--only 'SIGKILL rank'] [--sweep sharded]
    tests/cluster/with-lab python tests/campaign.py --faults 20 --cluster

The seed chooses the faults and their moments. Where a job then stands depends on the machine's speed.
"""

import argparse
import contextlib
import itertools
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import faults
import nfs
from harness import wait_for
from sweeps import KINDS, Sweep

# A fault comes alone, together with the one before, or while the run recovers from the one before.
TIMINGS = {"alone": 6, "together": 2, "in recovery": 2}


class Campaign:
    def __init__(self, folder, count, seed, cluster=False, only=(), kinds=(), say=print):
        self.folder = folder
        self.count = count
        self.cluster = cluster
        self.say = say
        self.rng = random.Random(seed)
        self.hits = []
        self.findings = []
        self.tally = Counter()
        self.kinds = kinds or KINDS
        self.references = {}
        usual = list(faults.ON_THE_CLUSTER if cluster else faults.LOCAL)
        with_services = [*usual, *faults.OF_SERVICES, *(faults.OF_SERVICES_NODES if cluster else faults.OF_SERVICES)]
        if set(only or ()) - set(usual):
            self.kinds = ["services"]
        self.planned = self.shuffled(only or usual)
        self.planned_with_services = self.shuffled(only or with_services)

    def shuffled(self, names):
        while True:
            yield from self.rng.sample(names, len(names))

    def next_fault(self, sweep):
        return next(self.planned_with_services if sweep.kind == "services" else self.planned)

    def run(self):
        for number, kind in enumerate(itertools.cycle(self.kinds)):
            if len(self.hits) + len(self.findings) >= self.count:
                break
            reference = self.reference(kind)
            sweep = Sweep(self.folder / str(number), kind, self.cluster)
            try:
                with nfs.shared(sweep.disk) if self.cluster else faults.small_disk(sweep.disk):
                    while not sweep.is_complete():
                        self.command(sweep, reference)
                    sweep.check_equals(reference)
                shutil.rmtree(sweep.project.path)
            except (AssertionError, OSError, subprocess.SubprocessError) as finding:
                self.findings.append(f"{kind}, in {sweep.project.path}: {finding!r:.2000}")
                self.say("FINDING", self.findings[-1])
                with contextlib.suppress(AssertionError):
                    sweep.project.close()
        return self

    def reference(self, kind):
        kind = "sharded" if kind == "sharded" else "plain"
        if kind not in self.references:
            self.references[kind] = Sweep(self.folder / kind, kind, self.cluster).undisturbed()
        return self.references[kind]

    def command(self, sweep, reference):
        """Run one command, with faults until it ends."""
        before = sweep.state()
        hits = []
        launch = sweep.start()
        timing = "in recovery" if before.jobs else "alone"
        if self.rng.random() < 0.2:
            delay = self.rng.uniform(0, reference.start_up_s)
        else:
            wait_for(lambda: ": rank" in launch.err or launch.poll() is not None, "the first job", 240)
            delay = self.rng.uniform(0, reference.job_s)
            timing = "alone"
        fault = self.next_fault(sweep)
        while launch.poll() is None and len(self.hits) < self.count:
            time.sleep(delay)
            if not (hit := faults.inject(fault, launch, sweep.run, random.Random(self.rng.random()))):
                break
            hits.append(hit)
            self.hits.append(hit)
            self.tally.update([fault, timing, sweep.kind])
            self.say(f"{sweep.project.path.name:>4} {sweep.kind:16} {timing:11} {hit}")
            fault = self.next_fault(sweep)
            timing, delay = self.next_moment(sweep, launch, hits, fault, reference)
        launch.ends(None, timeout=600)
        sweep.check(launch, hits, before)

    def next_moment(self, sweep, launch, hits, fault, reference):
        """Wait until the next fault may come. Return how it comes, and after what further delay."""
        timing = self.rng.choices(list(TIMINGS), TIMINGS.values())[0]
        if timing == "together" and faults.may_pair(hits[-1].fault, fault):
            return timing, 0
        ended = sweep.ended_attempts()
        is_last = any(hit.fault in faults.OF_THE_COMMAND for hit in hits)
        wait_for(lambda: launch.poll() is not None or (not is_last and sweep.ended_attempts() > ended), "an end", 600)
        if timing == "in recovery" and sweep.is_restarting():
            return timing, self.rng.uniform(0, 0.4)
        return "alone", self.rng.uniform(0, reference.job_s)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--faults", type=int, default=20)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--cluster", action="store_true")
    parser.add_argument("--only", action="append", choices=sorted(faults.ENDS))
    parser.add_argument("--sweep", action="append", choices=KINDS)
    options = parser.parse_args()
    if options.cluster and "TEST_CLUSTER" not in os.environ:
        parser.error("--cluster cancels jobs and kills nodes, so it runs only under tests/cluster/with-lab")
    if not options.cluster and set(options.only or ()) & {*faults.ON_THE_CLUSTER, *faults.OF_SERVICES_NODES}:
        parser.error("that fault needs --cluster")
    sys.stdout.reconfigure(line_buffering=True)
    folder = Path(tempfile.mkdtemp(prefix="campaign-"))
    done = Campaign(folder, options.faults, options.seed, options.cluster, options.only, options.sweep).run()
    print(", ".join(f"{name}: {count}" for name, count in sorted(done.tally.items())))
    print(f"{len(done.hits)} faults, {len(done.findings)} findings", *done.findings, sep="\n")
    if not done.findings:
        shutil.rmtree(folder)
    sys.exit(bool(done.findings))
