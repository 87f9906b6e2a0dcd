"""Decides which of the project's changes are a job's outputs, and which keep an attempt from counting.

Python reads through its view, and asks when a file differs from its copy. Any other program reads the project itself.
The kernel tells which files are read, but not by whom. So a read counts as the job's if such a program was at work.
"""

import os
import re
import shlex
from pathlib import Path

from orchestrate.guard.project.accesses import Accesses, Watch
from orchestrate.guard.project.commands import Commands
from orchestrate.guard.project.other_programs import Activity, OtherPrograms
from orchestrate.rank.view import choices
from orchestrate.rank.view.snapshot import WITHHELD, Entry, Snapshot
from orchestrate.runs import files
from orchestrate.runs.folder import shown
from orchestrate.runs.outputs import Outputs

_MAY_BE_DATA = (".json", ".txt", ".xml")
_READ_BY_COMPILED_CODE = re.compile(r"[\w.-]+\.(?:json|txt|xml|toml|ini|cfg|conf)\b")
_FIX = "Restore it and `resume`, or run today's files with `resume --current-code`"
_OUTPUT_FIX = "If it is an output, have git ignore it, or remove it before the launch"


class Changed(Exception):
    """The attempt cannot count as a run of the code that was launched."""


class Judge:
    def __init__(self, snapshot: Snapshot, outputs: Outputs) -> None:
        self._snapshot, self._outputs = snapshot, outputs
        self.programs = OtherPrograms()
        self.watch: Watch | None = None  # It begins once something that has no view may read the project.
        self.warnings: set[str] = set()
        self._files: dict[str, Entry] = {}
        self._commands = Commands(self._files)
        self._given_names: set[str] = set()  # A Python program may pass files of these names to compiled code.
        self._opened: set[str] = set()  # Python has opened these files.
        self._served: set[str] = set()  # Python has got the copies of these, in place of other content.
        self._known_to_differ: set[str] = set()  # These did at the last look.
        self._maybe_outputs: set[str] = set()  # These changed while a program without a view was writing.
        self._read_sources: set[str] = set()  # These Python files were read in their changed form.
        self._unless_opened: dict[str, str] = {}  # These were missed or read, unless they were meant for Python.

    def note_python(self, pid: int, arguments: list[str], config: str) -> None:
        self.programs.note_view(pid)
        texts = [config, *arguments]
        script = self._snapshot.entry(os.path.join(os.path.realpath(f"/proc/{pid}/cwd"), arguments[0]))
        if script and not script.is_added and os.path.isfile(script.copy):
            self._opened.add(script.path)
            texts.append(Path(script.copy).read_text(errors="replace"))
        self._given_names.update(_READ_BY_COMPILED_CODE.findall("\n".join(texts)))
        if self._given_names:
            self._begin_to_watch()

    def note_command(self, words: list[str]) -> None:
        self._begin_to_watch()
        is_shell_text = len(words) == 1 or (words[0].endswith("sh") and "-c" in words)
        self._commands.add(" ".join(words) if is_shell_text else shlex.join(words))
        self._note_state_of(self._commands.named)
        self.programs.note_start()

    def note_opened(self, path: str) -> None:
        self._opened.add(path)

    def note_write(self, path: str) -> None:
        is_stale = path in self._served and path not in self._outputs
        self._outputs.add(path)
        if is_stale:
            raise Changed(
                f"{_name(path)} has changed since the launch. The job has read the snapshot's older copy, and would "
                "now write over the newer file. `resume` runs it again, with the file as it is"
            )

    def choose(self, path: str, is_to_be_read: bool) -> str:
        """Answer a Python process for which a file's size or time differs from that of its copy."""
        entry = self._snapshot.entry(path)
        if entry is None or path in self._outputs or self._is_taken_for_output(path):
            return choices.PROJECT
        if entry.is_withheld and path in self._maybe_outputs:
            return choices.PROJECT
        if not is_to_be_read:
            return choices.COPY
        self._opened.add(path)
        if entry.is_withheld and path.endswith(_MAY_BE_DATA):
            self.warnings.add(f"{_name(path)} has changed since the launch, and this job read it as it is now")
            return choices.PROJECT
        if entry.is_withheld:
            raise Changed(
                f"{_name(path)} has changed since the launch. The snapshot has no copy, as the file is ignored by git, "
                "private or compiled. Run today's files with `resume --current-code`"
            )
        if not entry.is_added and os.path.isfile(entry.copy) and _differs(entry):
            if path in self._maybe_outputs and not path.endswith(".py"):
                raise Changed(
                    f"{_name(path)} changed while a program of the job that is not Python was running, so it may be an "
                    f"edit or an output. {_OUTPUT_FIX}. If it is an edit, `resume`"
                )
            self._served.add(path)
            if path.endswith(_MAY_BE_DATA):
                self.warnings.add(
                    f"{_name(path)} has changed since the launch, and this job read the snapshot's older copy. If it "
                    "is data, keep it outside the project"
                )
        return choices.COPY

    def look(self) -> None:
        """Judge what has happened since the last look."""
        if self.watch is None:
            return
        accesses = self.watch.since_last_call()  # These come first, so that each lies within the activity's time.
        activity = self.programs.look() if self.programs.may_be_running else Activity()
        if activity.may_have_read:
            accesses.unwatched |= self.watch.renew()
        self._judge_changes(accesses, activity)
        self._judge_reads(accesses, activity)
        self._note_state_of(accesses.changed & self._files.keys())
        if activity.may_have_read:
            self._note_state_of(self._commands.named)
            for path in self._commands.named:
                if path in accesses.removed or not os.path.exists(path):
                    self._unless_opened.setdefault(path, "was moved or deleted after the launch, and may be needed")

    def _note_state_of(self, paths: set[str]) -> None:
        self._known_to_differ -= paths
        self._known_to_differ |= {path for path in paths if not self._files[path].seems_unchanged()}

    def conclude(self) -> None:
        """Call this when the job's processes have ended. By then, Python has asked for all that was meant for it."""
        self.look()
        suspects = {path: how for path, how in self._unless_opened.items() if path not in self._opened}
        for path in self._read_sources - self._served:
            suspects[path] = "has changed since the launch, and was read"
        for path, how in sorted(suspects.items()):
            if path not in self._outputs:
                raise self._failure(path, how)

    def _judge_changes(self, accesses: Accesses, activity: Activity) -> None:
        for path in accesses.changed:
            entry = self._snapshot.entry(path)
            if entry is None or not (activity.may_have_read or activity.may_have_written):
                continue
            if self._commands.write(path):
                self._outputs.add(path)
            elif activity.may_have_written and self._commands.may_write_anywhere:
                if entry.is_added:  # No content of the launch's is at stake.
                    self._outputs.add(path)
                self._maybe_outputs.add(path)

    def _is_taken_for_output(self, path: str) -> bool:
        """Tools such as simulators write their results as JSON or text, often over those of the run before."""
        if path not in self._maybe_outputs or not path.endswith(_MAY_BE_DATA):
            return False
        self._outputs.add(path)
        self.warnings.add(f"{_name(path)} changed while a program of the job ran, and was taken for its output")
        return True

    def _judge_reads(self, accesses: Accesses, activity: Activity) -> None:
        read = accesses.read & self._files.keys()
        if accesses.unwatched:
            read |= {path for path in self._files if os.path.dirname(path) in accesses.unwatched}
        for path in sorted(read):
            if self._files[path].is_withheld and path.endswith(_MAY_BE_DATA):
                continue
            is_given = os.path.basename(path) in self._given_names
            if not (activity.may_have_read or is_given):
                continue
            if not self._was_changed_when_read(path, accesses) or path in self._outputs:
                continue
            if self._is_taken_for_output(path) or (self._files[path].is_withheld and path in self._maybe_outputs):
                continue
            if not activity.may_have_read:
                self._unless_opened[path] = "has changed since the launch, and was read"
            elif path.endswith(".py"):  # Most likely a later launch or an editor has read it.
                self._read_sources.add(path)
            else:
                raise self._failure(path, "has changed since the launch, and was read")

    def _was_changed_when_read(self, path: str, accesses: Accesses) -> bool:
        """An editor reads a file just before it changes it. A file may also be changed, read and restored."""
        if path in accesses.changed and os.path.dirname(path) not in accesses.unwatched:
            return path in accesses.read_after_change or path in self._known_to_differ
        return _differs(self._files[path])

    def _failure(self, path: str, how: str) -> Changed:
        reader = "by a program that reads the project and not the snapshot, such as a shell or compiled code"
        fix = f"{_FIX}. {_OUTPUT_FIX}" if path in self._maybe_outputs else _FIX
        return Changed(f"{_name(path)} {how} {reader}. {fix}")

    def _begin_to_watch(self) -> None:
        if self.watch:
            return
        folders = []
        for root, copy in self._snapshot.copies.items():
            for top, inner, names in os.walk(copy):
                inner[:] = set(inner) - {"__pycache__"}
                folders.append(folder := root + top.removeprefix(copy))
                for name in names:
                    if entry := self._snapshot.entry(os.path.join(folder, name.removesuffix(WITHHELD))):
                        self._files[entry.path] = entry
        self.watch = Watch(folders)


def _differs(entry: Entry) -> bool:
    """A file that was only touched, or was edited and restored, does not."""
    if entry.seems_unchanged():
        return False
    try:
        return entry.is_withheld or files.read_unnoticed(entry.path) != files.read_unnoticed(entry.copy)
    except OSError:
        return True


def _name(path: str) -> str:
    return shown(Path(path))
