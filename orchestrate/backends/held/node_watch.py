"""Runs in an allocation's queue: notices that a node has lost all its processes.

If a node is back before Slurm has missed it, as after a quick reboot, the allocation lives on, and each srun waits for
ever for a step that is gone. A keeper may be silent for good reasons, such as a long import. A shell that only echoes
has none.
"""

import contextlib
import os
import subprocess

from orchestrate.backends.slurm import scheduler

_MOST_SILENT_BEATS = 12
_ECHO = "while echo && read -t 120; do :; done"  # Its input never ends if its srun is killed.


class NodeWatch:
    def __init__(self, allocation: str, node: str) -> None:
        self._silent_beats: int | None = None  # None until the step has started, which can take long.
        self._srun = subprocess.Popen(
            [*scheduler.step_on(allocation, node), "--chdir=/", "bash", "--norc", "-c", _ECHO],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            env=scheduler.clean_environment(),
            bufsize=0,
        )
        assert self._srun.stdin
        assert self._srun.stdout
        self._input = self._srun.stdin
        self._output = self._srun.stdout
        os.set_blocking(self._output.fileno(), False)

    @property
    def has_ended(self) -> bool:
        return self._srun.poll() is not None

    @property
    def node_is_lost(self) -> bool:
        return (self._silent_beats or 0) >= _MOST_SILENT_BEATS

    def beat(self) -> None:
        """Beats are counted, and not seconds, as the queue itself may have been suspended."""
        if self._output.read():
            self._silent_beats = 0
        elif self._silent_beats is not None:
            self._silent_beats += 1
        with contextlib.suppress(OSError):
            self._input.write(b"\n")

    def close(self) -> None:
        self._input.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._srun.wait(0 if self.node_is_lost else 1)
        self._srun.kill()
        self._srun.wait()
        self._output.close()
