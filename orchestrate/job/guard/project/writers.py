"""Tells the job's own writes to the project from edits. Python announces its writes, but no other code does."""

import os
import re

from orchestrate.job.guard.project.commands import Commands
from orchestrate.job.guard.project.other_programs import Activity
from orchestrate.job.view.snapshot import Entry
from orchestrate.runs.outputs import Outputs

MAY_BE_DATA = (".json", ".txt", ".xml")
_SAVED_BY_NAME = re.compile(r"(?:(?:save|dump|export)\w*\(|--(?:out|save)[\w-]*[=\n])[^)\n]*?([\w.-]+\.\w+)")


class Writers:
    def __init__(self, outputs: Outputs, commands: Commands) -> None:
        self.outputs, self._commands = outputs, commands
        self.guessed: set[str] = set()  # These were taken for outputs without proof.
        self.maybe_by_tool: set[str] = set()  # These changed while a program that may write anything was writing.
        self.maybe_by_library: set[str] = set()  # These changed while Python's processes wrote as many bytes.
        self._saved_names: set[str] = set()

    def note_python(self, text: str) -> None:
        """Take a program's source and arguments. A library such as XGBoost saves in compiled code."""
        self._saved_names.update(name for name in _SAVED_BY_NAME.findall(text) if name.endswith(MAY_BE_DATA))

    def note_change(self, entry: Entry, activity: Activity) -> None:
        path, exists = entry.path, os.path.isfile(entry.path)
        is_written_by_command = (activity.may_have_read or activity.may_have_written) and self._commands.write(path)
        if is_written_by_command or (exists and os.path.basename(path) in self._saved_names):
            self.outputs.add(path)
        elif activity.may_have_written and self._commands.may_write_anywhere:
            self.maybe_by_tool.add(path)
            if entry.is_added:  # No content of the launch's is at stake.
                self.outputs.add(path)
        elif exists and 0 < _size(path) <= activity.written_by_python:
            self.maybe_by_library.add(path)

    def is_output(self, entry: Entry) -> bool:
        """Tools such as simulators write their results as JSON or text, often over those of the run before."""
        if entry.path in self.outputs:
            return True
        if entry.path in self.maybe_by_tool and entry.path.endswith(MAY_BE_DATA):
            self.guess(entry.path)
            return True
        return entry.path in self.maybe_by_tool and entry.is_withheld  # A build, for one.

    def guess(self, path: str) -> None:
        self.outputs.add(path)
        self.guessed.add(path)


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except OSError:
        return 0
