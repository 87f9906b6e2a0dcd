"""The command's part of `hold`, before and after the launch of its allocation."""

import shlex

from orchestrate.backends import control
from orchestrate.console import endings
from orchestrate.console.screen import Screen
from orchestrate.runs import find, holds
from orchestrate.runs.folder import RunFolder
from orchestrate.util import interrupts
from orchestrate.util.clock import Backoff
from orchestrate.util.errors import Refused
from orchestrate.util.words import command_name

_ASK_SLURM_S = 30
_LOOK_S = 1


def require_free_name(name: str) -> None:
    for run in find.matching(name):
        if holds.is_hold(run) and control.survey(run)[0].state.live:
            word = shlex.quote(name)
            raise Refused(
                f"you hold {name!r} already. Launch with --in {word}, `cancel {word}`, or give another --name."
            )


def wait_until_granted(run: RunFolder) -> None:
    """Ctrl-C withdraws the request, as it does for salloc."""
    try:
        holding = _wait(run)
    except KeyboardInterrupt:
        control.cancel(run, control.survey(run))
        Screen().say("the allocation is no longer asked for")
        raise
    name = shlex.quote(run.read().name)
    Screen().say(f"holding {holding.size}: {', '.join(holding.hosts)}")
    Screen().advise(
        f"It is given back after {run.job(0).settings.idle_min:g} min without a job.\n"
        f"  launch into it: {command_name()} -g --in {name} ...\n"
        f"  give it back:   {command_name()} cancel {name}"
    )


def _wait(run: RunFolder) -> holds.Holding:
    backoff = Backoff(longest_s=_LOOK_S)
    asks_at_s = 2.0
    said = ""
    while True:
        interrupts.raise_if_noted()
        if holding := holds.holding(run):
            return holding
        if backoff.waited_s() >= asks_at_s:
            asks_at_s += min(asks_at_s, _ASK_SLURM_S)
            found = control.reconcile(run)[0]
            if found.verdict:
                for text, _ in endings.summary(run, [found.job], {0: found.verdict}, is_sweep=False):
                    Screen().say(text, alarm=True)
                raise SystemExit(1)
            if found.reason not in ("", said):
                said = found.reason
                Screen().say(f"waiting for Slurm: {said}")
        backoff.sleep()
