"""The command as a host runs it for a laptop: first as the agent, and then as the agent's child."""

import json
import os

from orchestrate.cli import flags
from orchestrate.launch.request import LaunchRequest
from orchestrate.remote import wire
from orchestrate.runs import files
from orchestrate.util.errors import Refused, RefusedExit, exit_on_refusal


def serve(argv: list[str]) -> int:
    if argv[0] == wire.ORDER:
        return _obey(int(argv[1]))
    with exit_on_refusal():
        if argv != [wire.AGENT]:
            raise Refused("this version of orchestrate cannot talk to the laptop's.")
    from orchestrate.remote.agent import Agent

    Agent().serve()
    os._exit(0)  # A thread still reads the input, which Python's own exit would wait for.


def _obey(fd: int) -> int:
    """Do what the agent has written to that file. If it is refused, the file then has the reason."""
    os.set_inheritable(fd, False)
    order = json.loads(os.pread(fd, os.fstat(fd).st_size, 0))
    os.ftruncate(fd, 0)
    try:
        if "request" in order:
            from orchestrate.launch import entry

            entry.serve(files.decode(LaunchRequest, order["request"]), gives_advice=not order["for_api"])
            return 0
        with exit_on_refusal():
            return _call(order) if "method" in order else _serve_verb(order)
    except RefusedExit as refusal:
        os.pwrite(fd, os.fsencode(refusal.message), 0)
        raise


def _serve_verb(order: wire.Message) -> int:
    """The words are parsed as they were typed. Only the runs have other names here."""
    options = flags.parse(order["argv"])
    vars(options).update(order.get("instead", {}))
    return int(options.subcommand(options))


def _call(order: wire.Message) -> int:
    from orchestrate.api import Run

    result = getattr(Run(order["run"]), order["method"])(**order["arguments"])
    print(json.dumps(None if isinstance(result, Run) else result, default=str))
    return 0
