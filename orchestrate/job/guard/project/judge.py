"""Decides which version of a file Python gets, and when an attempt cannot count as a run of what was launched.

Python reads through its view, and asks when a file differs from its copy. Any other program reads the project itself.
The kernel tells which files are read, but not by whom. So a read counts as the job's if such a program was at work.
"""

import os
import re
from pathlib import Path

from orchestrate.job.guard.project.accesses import Accesses, Watch
from orchestrate.job.guard.project.commands import Commands
from orchestrate.job.guard.project.other_programs import Activity, OtherPrograms
from orchestrate.job.guard.project.snapshot_files import SnapshotFiles, differs
from orchestrate.job.view import choices
from orchestrate.job.view.snapshot import Entry, Snapshot
from orchestrate.runs.folder import shown
from orchestrate.runs.outputs import Outputs

_READ_BY_COMPILED_CODE = re.compile(r"[\w.-]+\.(?:json|txt|xml|toml|ini|cfg|conf)\b")
_TODAYS = "run today's files with `resume --current-code`"
_READER = "a program that reads the project and not the snapshot, such as a shell or compiled code"
_WAS_READ = f"has changed since the launch, and was read by {_READER}. Restore it and `resume`, or {_TODAYS}"
_WAS_MISSING = f"was moved or deleted, and may be needed by {_READER}. Restore it and `resume`, or {_TODAYS}"
_HAS_NO_COPY = (
    "has changed since the launch. The snapshot has no copy, as the file is ignored by git, private or compiled, or "
    f"its project is too large. You can {_TODAYS}"
)
_IS_OUTSIDE = f"has changed since the launch, and is not in the snapshot. Put its folder in PYTHONPATH, or {_TODAYS}"
_EDIT_OR_OUTPUT = (
    "changed while a tool of the job was running, so it may be an edit or an output. If it is an output, have git "
    "ignore it, or remove it before the launch. If it is an edit, `resume`"
)
_WOULD_BE_LOST = (
    "has changed since the launch. The job has read the snapshot's older copy, and would now write over the newer "
    "file. `resume` runs it again, with the file as it is"
)
_OLDER_DATA = (
    "has changed since the launch, and this job read the snapshot's older copy. If it is data, keep it outside the "
    "project"
)
_NEWER_DATA = "has changed since the launch, and this job read it as it is now"
_GUESSED = "changed while the job was writing, and was treated as its output"
MAY_BE_DATA = (".json", ".txt", ".xml")
_SAVED_BY_NAME = re.compile(r"(?:(?:save|dump|export)\w*\(|--(?:out|save)[\w-]*[=\n])[^)\n]*?([\w.-]+\.\w+)")


class Changed(Exception):
    def __init__(self, path: str, what: str) -> None:
        super().__init__(_about(path, what))


class Writers:
    """Tells the job's own writes to the project from edits. Python announces its writes, but no other code does."""

    def __init__(self, outputs: Outputs, commands: Commands) -> None:
        self.outputs = outputs
        self._commands = commands
        self.guessed: set[str] = set()  # Files that were taken for outputs without proof.
        self.maybe_by_tool: set[str] = set()  # Changed while a program that may write anything was writing.
        self.maybe_by_library: set[str] = set()  # Changed while Python's processes wrote as many bytes.
        self._saved_names: set[str] = set()

    def note_python(self, text: str) -> None:
        """Take a program's source and arguments. A library such as XGBoost saves in compiled code."""
        self._saved_names.update(name for name in _SAVED_BY_NAME.findall(text) if name.endswith(MAY_BE_DATA))

    def note_change(self, entry: Entry, activity: Activity) -> None:
        path = entry.path
        exists = os.path.isfile(entry.path)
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


class Judge:
    def __init__(self, snapshot: Snapshot, outputs: Outputs, is_service: bool = False) -> None:
        self._is_service = is_service
        self._snapshot = snapshot
        self._files = SnapshotFiles(snapshot)
        self._programs = OtherPrograms()
        self._commands = Commands(self._files)
        self._writers = Writers(outputs, self._commands)
        self.watch: Watch | None = None  # The watch begins once something that has no view may read the project.
        self._late_accesses = Accesses()
        self._warnings: dict[str, str] = {}
        self._given: set[str] = set()  # Files that a Python program names, and may pass to compiled code.
        self._opened: set[str] = set()  # Files that Python has opened.
        self._served: set[str] = set()  # Files whose copies Python has got, in place of other content.
        self._differing: set[str] = set()  # Files that differed from their copies at the last check.
        self._read_sources: set[str] = set()  # Python files that were read in their changed form.
        self._unless_opened: dict[str, str] = {}  # Files that fail the job, unless they were meant for Python.

    def warnings(self) -> list[str]:
        found = self._warnings | dict.fromkeys(self._writers.guessed, _GUESSED)
        return [_about(path, what) for path, what in sorted(found.items())]

    def note_python(self, pid: int, arguments: list[str], config: str) -> None:
        self._programs.note_view(pid)
        text = "\n".join([config, *arguments])
        script = self._snapshot.entry(os.path.join(os.path.realpath(f"/proc/{pid}/cwd"), arguments[0]))
        if script and not script.is_added and os.path.isfile(script.copy):
            self._opened.add(script.path)
            text += "\n" + Path(script.copy).read_text(errors="replace")
        if names := set(_READ_BY_COMPILED_CODE.findall(text)):
            self._given |= {path for path in self._files.by_path if os.path.basename(path) in names}
            self._writers.note_python(text)
        if self._given:
            self.watch = self.watch or Watch(self._files.folders)

    def note_command(self, words: list[str]) -> None:
        self.watch = self.watch or Watch(self._files.folders)
        self._commands.add_arguments(words)
        self._note_state_of(self._commands.named)
        self._programs.note_start()

    def note_opened(self, path: str) -> None:
        self._opened.add(path)

    def note_import(self, path: str, launched: float) -> None:
        """Python is importing a file that is not in the snapshot."""
        if self._files.is_edited_in_another_project(path, launched):
            raise Changed(path, _IS_OUTSIDE)

    def note_write(self, path: str) -> None:
        is_stale = path in self._served and path not in self._writers.outputs
        self._writers.outputs.add(path)
        if is_stale:
            raise Changed(path, _WOULD_BE_LOST)

    def choose(self, path: str, is_to_be_read: bool) -> str:
        """Answer a Python process for which a file's size or time differs from that of its copy."""
        entry = self._snapshot.entry(path)
        if entry is None or self._writers.is_output(entry):
            return choices.PROJECT
        if not is_to_be_read:
            return choices.COPY
        self._opened.add(path)
        if entry.is_withheld and path.endswith(MAY_BE_DATA):
            self._warnings[path] = _NEWER_DATA
            return choices.PROJECT
        if entry.is_withheld:
            raise Changed(path, _HAS_NO_COPY)
        if not entry.is_added and os.path.isfile(entry.copy) and differs(entry):
            if path in self._writers.maybe_by_tool and not path.endswith(".py"):
                raise Changed(path, _EDIT_OR_OUTPUT)
            self._served.add(path)
            if path.endswith(MAY_BE_DATA):
                self._warnings[path] = _OLDER_DATA
        return choices.COPY

    def check(self) -> None:
        """Judge what has happened since the last check. What happens during this one may show in the next activity."""
        if self.watch is None:
            return
        accesses = self._late_accesses
        self._late_accesses = Accesses()
        self.watch.add_news_to(accesses)
        activity = self._programs.activity()
        self.watch.add_news_to(self._late_accesses)
        if activity.may_have_read:
            accesses.unwatched |= self.watch.renew()
        self._judge(accesses, activity)
        self._note_state_of(accesses.changed)
        self._judge(self._late_accesses, activity)
        if activity.may_have_read:
            self._note_state_of(self._commands.named)
            # A program that looks for a missing file leaves no event.
            missing = [path for path in self._commands.named & self._differing if not os.path.exists(path)]
            self._unless_opened |= dict.fromkeys(missing, _WAS_MISSING)

    def conclude(self) -> None:
        """Call this when the job's processes have ended. By then, Python has asked for all that was meant for it."""
        self.check()
        suspects = {path: what for path, what in self._unless_opened.items() if path not in self._opened}
        suspects |= dict.fromkeys(self._read_sources - self._served, _WAS_READ)
        for path, what in sorted(suspects.items()):
            if path not in self._writers.outputs:
                raise Changed(path, what)

    def _judge(self, accesses: Accesses, activity: Activity) -> None:
        read = accesses.read & self._files.by_path.keys()
        if accesses.unwatched:
            read |= {path for path in self._files.by_path if os.path.dirname(path) in accesses.unwatched}
        # git reads every changed file, and computes nothing from them. A server is always at work, on its sockets.
        if self._commands.runs_git_on_files or self._is_service:
            read &= self._commands.named | self._given
        if not activity.may_have_read:
            read &= self._given
        first = read - accesses.read_after_change  # `sed -i` reads an edit before it makes the file an output.
        self._judge_reads(first, accesses, activity)
        for entry in filter(None, map(self._snapshot.entry, list(accesses.changed))):
            self._writers.note_change(entry, activity)
        self._judge_reads(read - first, accesses, activity)
        if activity.may_have_read:
            self._unless_opened |= dict.fromkeys(self._commands.named & accesses.removed, _WAS_MISSING)

    def _judge_reads(self, paths: set[str], accesses: Accesses, activity: Activity) -> None:
        for entry in (self._files.by_path[path] for path in sorted(paths)):
            if self._had_changed_when_read(entry, accesses):
                self._judge_read(entry, activity)

    def _had_changed_when_read(self, entry: Entry, accesses: Accesses) -> bool:
        """An editor reads a file just before it changes it. A file may also be changed, read and restored."""
        assert self.watch
        path = entry.path
        differs_now = differs(entry)
        self.watch.add_news_to(self._late_accesses)
        has_just_changed = path in accesses.changed or path in self._late_accesses.changed
        if has_just_changed and os.path.dirname(path) not in accesses.unwatched:
            return path in accesses.read_after_change or path in self._differing
        return differs_now

    def _judge_read(self, entry: Entry, activity: Activity) -> None:
        path = entry.path
        if self._writers.is_output(entry):
            return
        if entry.is_withheld and path.endswith(MAY_BE_DATA):
            return
        if activity.may_have_read and path.endswith(".py"):  # Most likely a later launch or an editor has read it.
            self._read_sources.add(path)
        elif activity.may_have_read:
            raise Changed(path, _EDIT_OR_OUTPUT if path in self._writers.maybe_by_tool else _WAS_READ)
        elif path in self._writers.maybe_by_library and path not in self._opened:
            self._writers.guess(path)
        else:
            self._unless_opened[path] = _WAS_READ

    def _note_state_of(self, paths: set[str]) -> None:
        for path in paths & self._files.by_path.keys():
            if differs(self._files.by_path[path]):
                self._differing.add(path)
            else:
                self._differing.discard(path)


def _about(path: str, what: str) -> str:
    return f"{shown(Path(path))} {what}"
