"""The rank: attaches what watches the program, runs it, and leaves its end to Python."""

import atexit
import contextlib
import faulthandler
import os
import signal
import sys
import tempfile
from collections.abc import Callable
from types import TracebackType
from typing import Any, NoReturn

from orchestrate import optional
from orchestrate.job import rank_state
from orchestrate.job.patches import hidden_gpus, python_hooks, submitit_hooks, torch_hooks
from orchestrate.job.rank import cold, debugger, probe, program, service_calls, stop_signal, teardown, warm
from orchestrate.job.rank.program import Assignment, exec_cold, receive
from orchestrate.job.rank.recorder import Recorder, exit_status
from orchestrate.job.warm import shadows
from orchestrate.runs import addresses, hints, starts
from orchestrate.runs.records import Start
from orchestrate.util import caveats, environment, patching, processes, stacks, system
from orchestrate.util.become_rank import BecomeRank
from orchestrate.workers import client, server


def start_cold(carrier: str) -> NoReturn:
    raise BecomeRank(Rank(receive(int(carrier)), is_warm=False))


class Rank:
    """engine.py runs it as its last statement, within `with`, which sees how the program ends but changes nothing."""

    def __init__(self, assignment: Assignment, is_warm: bool) -> None:
        self._assignment = assignment
        self._is_warm = is_warm
        self._recorder = Recorder(
            assignment.folder, assignment.number, assignment.guard, assignment.job.settings.post_mortem
        )
        self._preloaded: set[str] = set()
        self._until_exit = contextlib.ExitStack()
        self._compiler_variables: dict[str, str | None] = {}  # Those under which torch's compiler was preloaded.
        self._watch: warm.RankWatch | None = None

    def __enter__(self) -> None:
        if self._is_warm:
            warm.close_descriptors()
        patching.turn_off(self._assignment.job.settings.patches_off or ())
        caveats.add(*self._assignment.warnings)
        atexit.register(self._withdraw)  # Python runs the program's later handlers first.

    def run(self) -> None:
        assignment = self._assignment
        env = dict(os.environ)
        self._set_up_process()
        self._attach()
        teardown.begin()
        program.prepare(assignment.program)
        sys.orig_argv = program.command_line(assignment.program)
        self._preloaded = shadows.loaded_by_us()
        stacks.note_preloaded()
        self._start_worker_server()
        if self._is_warm:
            self._watch_opening(env)
        if assignment.program.kind == "script":
            program.execute(assignment.program)
        else:
            program.execute_job(assignment, self._start_worker_server, self._recorder.note)

    def _watch_opening(self, env: dict[str, str]) -> None:
        assignment = self._assignment
        has_torch = "torch" in sys.modules

        def start_cold(reason: str) -> NoReturn:
            if assignment.job.size.ranks > 1:
                reason = f"on rank {assignment.number}, {reason}"
            starts.note(assignment.folder, Start(warm=False, reason=reason))
            exec_cold(assignment, env, reason)

        def on_done() -> None:
            self._compiler_variables = warm.read_by_compiler()
            if assignment.number == 0:
                starts.note(assignment.folder, Start(True) if has_torch else Start(False, warm.why_without_torch()))

        inherited = {name: value for name, value in env.items() if name not in assignment.own_variables}
        self._watch = warm.RankWatch(inherited, start_cold, on_done)
        self._watch.start()

    def __exit__(self, _: object, error: BaseException | None, traceback: TracebackType | None) -> None:
        if self._watch:
            self._watch.stop()
            self._watch = None
        self._warn_of_late_changes()
        self._recorder.note(error=error)
        status: int | None = exit_status(error)
        if error and not isinstance(error, SystemExit):
            error.__traceback__ = stacks.from_program_on(traceback)
            is_plain = torch_hooks.unwrap_excepthook(sys.excepthook) is sys.__excepthook__
            if is_plain and sys.stderr is sys.__stderr__ and self._recorder.is_in_rank:
                self._replace(sys, "excepthook", lambda *_: None)  # The verdict shows the traceback. Once is enough.
            if not is_plain or isinstance(error, KeyboardInterrupt):
                status = None  # A hook may call sys.exit, and Python answers an interrupt by a signal to itself.
        atexit.register(self._after_threads, status)  # Python runs the latest handler first.

    def _after_threads(self, status: int | None) -> None:
        if status == 0:
            optional.checks.conclude()
        self._recorder.conclude()
        torch_hooks.prepare_for_exit()
        has_plain_streams = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
        is_certain = has_plain_streams and patching.is_on("teardown")  # A failed flush changes the status.
        teardown.arrange(status if is_certain else None)

    def _withdraw(self) -> None:
        """Whatever we still held at Python's end would be finalized too late, when the modules are half gone."""
        self._until_exit.close()
        patching.remove_import_hooks()
        client.let_go()
        torch_hooks.let_gloo_come_to_rest()
        if self._is_warm:
            warm.give_libraries_main(None)
        teardown.after_handlers()

    def _replace(self, owner: Any, name: str, value: Any) -> None:
        self._until_exit.callback(patching.replace(owner, name, value))

    def _set_up_process(self) -> None:
        for stream in (sys.stdout, sys.stderr):  # A line is one write, so workers' lines cannot tear it.
            stream.reconfigure(line_buffering=True, write_through=False)  # type: ignore[union-attr]
            if patching.is_on("output"):
                self._replace(stream.buffer, "write", _checking(stream.buffer.write))
        system.line_buffer_c_stdout()
        tempfile.tempdir = None
        signal.signal(signal.SIGINT, signal.default_int_handler)
        if patching.is_on("signals"):
            self._until_exit.callback(stop_signal.watch_handlers())
        if patching.is_on("stacks"):
            faulthandler.enable(self._assignment.dumps)
            faulthandler.register(system.DUMP_STACK, self._assignment.dumps)
            client.dump_stacks_to(self._assignment.dumps)
        debugger.install()
        processes.unblock_signals()
        if patching.is_on("probe"):
            self._until_exit.enter_context(probe.running(self._assignment.probe))
        else:
            os.close(self._assignment.probe)

    def _attach(self) -> None:
        torch_hooks.reseed_after_fork()
        if "torch" not in sys.modules:
            cold.expect_torch(self._assignment, self._assignment.why_cold or warm.why_without_torch())
        server.expect_threads()
        patching.after_import("torch", self._attach_to_torch)
        patching.after_import("submitit", submitit_hooks.install)
        if self._assignment.job.settings.services:
            patching.after_import("omegaconf", addresses.add_resolver)  # A script may read configs of its own.
            if patching.is_on("probe"):
                service_calls.watch()
        optional.integrations.attach(self._assignment.run, self._assignment.job, patching.after_import)
        optional.checks.attach(self._assignment.job)

    def _attach_to_torch(self) -> None:
        job = self._assignment.job
        python_hooks.reorder_main_after_torch()

        def context_for(loader: Any) -> Any:
            from orchestrate.workers import context

            return context.for_loader(loader, job.settings.start_method)

        def joining() -> None:
            with contextlib.suppress(OSError):
                self._assignment.folder.of_rank(self._assignment.number, "joining").touch()

        torch_hooks.install(context_for, joining)
        has_own_gpus = job.settings.gpu_visibility == "own" and self._assignment.variables[environment.OWN_GPUS]
        if has_own_gpus and job.size.tasks_per_node > 1:
            hidden_gpus.install(job.size.gpus_per_node)

    def _start_worker_server(self) -> None:
        if self._assignment.job.settings.start_method == "forkserver" and patching.is_on("workers"):
            client.start_if_clean()

    def _warn_of_late_changes(self) -> None:
        """Nothing can be done about these once the program is under way, but they must not pass in silence."""
        for name, file in shadows.find(self._preloaded, sys.path).items():
            caveats.add(
                f"{name} was loaded before the program put {file} on its path, so `import {name}` did not give that "
                "file. If it should, name the folder in PYTHONPATH"
            )
        for name, value in self._compiler_variables.items():
            if os.environ.get(name) != value:
                caveats.add(
                    f"the program set {name} after the warm start had imported torch's compiler, which may not have "
                    "read it. Set it in the shell, or set hydra.launcher.warm_start=false"
                )


def _checking(write: Callable[[bytes], int]) -> Callable[[bytes], int]:
    """Count the main thread's output, and note a failed write: loggers swallow the error, and Python a short one."""

    def checked(data: bytes) -> int:
        rank_state.note_progress()
        try:
            written = write(data)
        except OSError:
            caveats.add(hints.OUTPUT_GAP)
            raise
        if written < len(data):
            caveats.add(hints.OUTPUT_GAP)
        return written

    return checked
