"""Runs in a rank's guard: holds the rank back until the services are ready, and tells when it waits for one."""

import contextlib
import signal
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import psutil

from orchestrate.job.guard import descendants
from orchestrate.job.messages import Instruction, Link, Sample
from orchestrate.runs import files
from orchestrate.runs.addresses import Addresses, name_at
from orchestrate.runs.records import Stop
from orchestrate.runs.settings import Settings
from orchestrate.util import processes, procfs, syscalls, system


def until_ready(
    link: Link, signals: processes.Signals, messages: list[dict[str, Any]], stops: Mapping[signal.Signals, Stop]
) -> Addresses | None:
    """Return the services' addresses, or None if the rank is not to start. `messages` gains all that has come."""
    while not link.is_closed:
        latest = next(message["instruction"] for message in reversed(messages) if "instruction" in message)
        instruction = files.decode(Instruction, latest)
        if instruction.stop or instruction.abort:
            return None
        if instruction.services:
            return instruction.services
        received = signals.wait(60, link.socket.fileno())[0]
        for signum, reason in stops.items():
            if signum in received:
                link.send(stop=reason)
        messages += [{"warning": signum} for signum in received.intersection(system.WARNINGS)]
        messages += link.receive()
    return None


def completed(sample: Sample, rank: int, addresses: Addresses, settings: Settings) -> Sample:
    """Add the services on which the rank is blocked, and keep only those calls that it has made well into a stall."""
    recent_s = (settings.stall_report_s or Settings.stall_report_s) / 2
    return replace(
        sample,
        services=_awaited(rank, addresses, has_helpers=sample.worker is not None),
        service_calls={name: seconds for name, seconds in sample.service_calls.items() if seconds < recent_s},
    )


def _awaited(rank: int, addresses: Addresses, has_helpers: bool) -> list[str]:
    """Return the services on whose connections the rank is blocked. An open connection alone proves nothing.

    `has_helpers` says that its main thread is known to wait for other threads or processes, whose waits then count.
    """
    counts_all = has_helpers or syscalls.waits_for_thread_or_child(rank)
    found = set()
    own = descendants.of_the_program()
    if any(procfs.is_frozen(process.pid) for process in own):  # The service may be waiting for that one.
        return []
    for process in own:
        if process.pid != rank and not counts_all:
            continue
        with contextlib.suppress(psutil.Error, OSError):
            threads = procfs.native_threads(process.pid) if counts_all else [rank]
            blocked_on = {fd for thread in threads for fd in syscalls.awaited_descriptors(process.pid, thread)}
            for each in process.net_connections("tcp"):
                if each.raddr and each.fd in blocked_on:
                    found.add(name_at(each.raddr.ip.removeprefix("::ffff:"), each.raddr.port, addresses))
    return [name for name in addresses if name in found]
