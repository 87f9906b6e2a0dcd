"""Submits jobs to their backend and attends them to the end: for a launch, and for `resume`."""

import contextlib
import shlex
import signal
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from orchestrate import interrupts, processes, system
from orchestrate.backends.local.template import Template
from orchestrate.console import endings, report, tables
from orchestrate.console.follow import Follower
from orchestrate.console.screen import Screen
from orchestrate.runs import files, find, links
from orchestrate.runs.folder import RunFolder, relocate
from orchestrate.runs.records import Job, State, Verdict
from orchestrate.words import command_name, numbered

INTERRUPTED = 130


def _command_for(verb: str, run: RunFolder) -> str:
    return f"{command_name()} {verb} {shlex.quote(str(run))}"


class Driver:
    def __init__(self, run: RunFolder, template: Template | None = None) -> None:
        self.run, self.screen = run, Screen()
        self._template = template
        self._interrupts = 0
        self._remembered = False

    def check(self, jobs: list[Job]) -> None:
        if jobs[0].backend == "slurm":
            from orchestrate.backends.slurm import submit

            submit.check(self.run, jobs)

    def submit(self, jobs: list[Job], own_code: bool = True) -> list[Job]:
        """Without `own_code`, the helpers run the snapshot's copy of this package, if it has one."""
        interrupts.raise_if_noted()
        if not self._remembered:
            self._remembered = True
            find.remember(self.run)
        copies = self.run.launch(jobs[0].launch).copies() if jobs[0].use_snapshot else {}
        package = Path(relocate(str(system.PACKAGE), copies))
        if jobs[0].backend == "slurm":
            from orchestrate.backends.slurm import submit

            jobs = submit.submit(self.run, jobs, package)
            ids = dict.fromkeys(str(job.slurm_id).partition("_")[0] for job in jobs)
            numbers = numbered("job", (job.number for job in jobs))
            self.screen.say(f"{numbers} submitted as Slurm job {', '.join(ids)}")
            return jobs
        from orchestrate.backends.local import executor

        wanted = any(job.settings["warm_start"] for job in jobs), system.PACKAGE if own_code else package
        if not (self._template and self._template.suits(*wanted) and self._template.process.poll() is None):
            if self._template:
                self._template.close()
            self._template = Template(*wanted)
        return executor.submit(self.run, jobs, self._template)

    def detach(self) -> None:
        if self._template:
            self._template.detach()
        self._say_how_to_return()

    def attend(self, jobs: list[Job], is_sweep: bool, table: bool) -> dict[int, Verdict]:
        """Stream the jobs and say how they ended. Exits if interrupted."""
        follower = Follower(self.run, jobs, self.screen, is_sweep, jobs[0].settings["console_ranks"])
        reviver, told = processes.Reviver(), False

        def each_round() -> None:
            nonlocal told
            if self._template:
                reviver.check([self._template.process.pid] if self._template.process.poll() is None else [])
            if self._interrupts and not told:
                told = True
                self.screen.say("stopping: a program that saves has its grace. Ctrl-C again ends it at once.")

        try:
            with self._passing_signals_on():
                interrupts.raise_if_noted()
                follower.follow(each_round)
        except KeyboardInterrupt:
            if not self._template:
                self._say_how_to_return()
            raise SystemExit(INTERRUPTED) from None
        if self._template and (self._template.process.poll() or 0) > 0:
            words = self._template.early_output() or files.tail(self.run.queue_log)
            self.screen.say(f"the queue process failed:\n{words}", alarm=True)
        links.remove_if_finished(self.run)
        self._conclude(jobs, follower.verdicts, is_sweep, table)
        if self._interrupts:
            raise SystemExit(INTERRUPTED)
        return follower.verdicts

    def _conclude(self, jobs: list[Job], found: dict[int, Verdict], is_sweep: bool, table: bool) -> None:
        if is_sweep and table:
            rows = report.rows(self.run)
            self.screen.table(tables.render([row[:-1] for row in tables.job_table(rows)], sys.stderr))
        for text, failed in endings.summary(self.run, jobs, found, is_sweep):
            self.screen.say(text, alarm=failed)
        states = {verdict.state for verdict in found.values()}
        if table and (State.STOPPED in states or (is_sweep and states != {State.COMPLETED})):
            self.screen.say(f"To run what did not complete: {_command_for('resume', self.run)}")
        elif table and is_sweep:
            self.screen.say(f"Run folder: {self.run}")

    def _say_how_to_return(self) -> None:
        follow, cancel = _command_for("logs -f", self.run), _command_for("cancel", self.run)
        self.screen.say(f"The run goes on.\n  follow it: {follow}\n  cancel it: {cancel}")

    @contextlib.contextmanager
    def _passing_signals_on(self) -> Iterator[None]:
        """The handler itself tells the queue, so a blocked terminal cannot hold a stop up."""

        def handle(signum: int, _: object) -> None:
            self._interrupts += 1
            if self._template is None or self._interrupts > 2:
                raise KeyboardInterrupt
            again = self._interrupts > 1 and signum == signal.SIGINT
            self._template.signal(signal.SIGQUIT if again else signum)

        signums = [signal.SIGINT, signal.SIGTERM]
        if signal.getsignal(signal.SIGHUP) is not signal.SIG_IGN:  # as it is under nohup
            signums.append(signal.SIGHUP)
        on_main_thread = threading.current_thread() is threading.main_thread()
        before = {signum: signal.signal(signum, handle) for signum in signums if on_main_thread}
        try:
            yield
        finally:
            for signum, handler in before.items():
                signal.signal(signum, handler)
