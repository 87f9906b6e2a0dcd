"""What a rank is to do, and how it hands that to a new interpreter."""

import os
import pickle
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

from orchestrate.job.view import starting
from orchestrate.runs.folder import AttemptFolder, RunFolder
from orchestrate.runs.records import Job, Program
from orchestrate.util import file_descriptors, processes


@dataclass(frozen=True)
class Assignment:
    run: RunFolder
    job: Job
    folder: AttemptFolder
    number: int
    program: Program  # Its arguments and search path are final.
    variables: dict[str, str]  # The guard has given the rank these.
    guard: int  # This is the guard's pid.
    probe: int  # The guard asks its questions through this descriptor,
    dumps: int  # and reads faulthandler's stacks through this one.
    warnings: list[str]


def exec_cold(assignment: Assignment, env: Mapping[str, str]) -> NoReturn:
    """Replace this process by a new interpreter, which has imported nothing, and runs the assignment."""
    carrier = file_descriptors.memory_file()
    os.pwrite(carrier, pickle.dumps(assignment), 0)
    for fd in (carrier, assignment.probe, assignment.dumps):
        os.set_inheritable(fd, True)
    command = processes.engine_command("rank", carrier)
    os.execve(command[0], command, env)


def receive(carrier: int) -> Assignment:
    """Runs in the new interpreter, as the reverse of `exec_cold`."""
    with open(carrier, "rb") as file:
        assignment: Assignment = pickle.load(file)
    for fd in (assignment.probe, assignment.dumps):
        file_descriptors.keep_as_ours(fd)
    starting.install([assignment.program.target, *assignment.program.argv])  # The view has not survived the exec.
    return assignment
