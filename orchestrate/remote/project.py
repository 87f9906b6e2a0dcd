"""Finds the files that go to a host, and the state of their git repository."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrate.launch import named_files, snapshot, sources
from orchestrate.launch.request import Origin
from orchestrate.remote.ssh import Place
from orchestrate.runs.settings import Settings
from orchestrate.util import git
from orchestrate.util.errors import Refused

_NO_DATA = re.compile(r"\..*|__pycache__|outputs|multirun|v?env|docs|LICENSE|Makefile|.*\.(md|ipynb|lock|egg-info)")


@dataclass(frozen=True)
class Shipment:
    contents: dict[str, bytes]
    listing: dict[str, tuple[str, int]]  # Each file has its checksum and its mode.
    left_out: list[str]  # Nothing is sent of these names at the project's top, which a program might read.
    withheld: list[str]  # These files are ignored or private, although the code mentions them.


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def here(cls) -> "Project":
        try:
            return cls(sources.project_of(Path.cwd()))
        except OSError:  # The working directory is gone, or closed to us. A verb may still be given a run's folder.
            return cls(Path("/"))

    def place(self, text: str) -> Place:
        return Place.parse(text, f"orchestrate-projects/{self.root.name.replace(':', '-')}")

    def cwd(self) -> str:
        return os.path.relpath(Path.cwd(), self.root)

    def name_of(self, path: str | Path) -> str | None:
        """Return the path within the project, if it lies there."""
        for whole in map(Path, (os.path.abspath(path), os.path.realpath(path))):
            if whole.is_relative_to(self.root):
                return str(whole.relative_to(self.root))
        return None

    def to_send(
        self, named: Collection[str] = (), words: Sequence[str] = (), max_mb: float = Settings.snapshot_max_mb
    ) -> Shipment:
        """Return what a snapshot would copy. The files that the command has `named` go whatever they are."""
        if self.root in (Path.home(), Path("/")):
            raise Refused(f"--on sends the project, and that would be all of {self.root}. Launch from its folder.")
        if not shutil.which("git") and any((self.root / sign).exists() for sign in (".git", ".gitignore")):
            raise Refused("only git can tell which files are ignored, and must not be sent. Install it.")
        also = {self.root / name for name in named if (self.root / name).is_file()}
        contents = snapshot.contents_of(self.root, also, named_files.files_in(words, os.getcwd()), words)
        snapshot.require_within_limits(self.root, contents.copied, max_mb)
        modes = contents.copied | sources.modes(self.root, also)
        clones = [folder for folder in {f for path in modes for f in path.parents} if self._is_a_clone(folder)]
        ignored = git.ignored(self.root, clones)  # Within itself, such a clone ignores nothing.
        modes = {path: mode for path, mode in modes.items() if path in also or ignored.isdisjoint(path.parents)}
        names = {path: str(path.relative_to(self.root)) for path in sorted(modes)}
        sent = {name: path.read_bytes() for path, name in names.items()}
        listing = {name: (checksum(sent[name]), modes[path]) for path, name in names.items()}
        withheld = sorted(contents.withheld - also)
        mentioned = [path for path in withheld if _is_mentioned(path, sent.values())]
        return Shipment(sent, listing, self._left_out(sent), [str(path.relative_to(self.root)) for path in mentioned])

    def _is_a_clone(self, folder: Path) -> bool:
        return self.root in folder.parents and (folder / ".git").exists()

    def _left_out(self, sent: Collection[str]) -> list[str]:
        tops = {Path(name).parts[0] for name in sent}
        return sorted(name for name in os.listdir(self.root) if name not in tops and not _NO_DATA.fullmatch(name))

    def origin(self, sent: Collection[str]) -> Origin:
        """The patch has only files that are sent, and of a deleted one only the name."""
        if not git.is_in_git(self.root):
            return Origin()
        changes = self._git("status", "--porcelain=v2", "--branch", "--", ":/", ":!outputs", ":!multirun").splitlines()
        commit, is_dirty = changes[0].split()[-1], any(not line.startswith("#") for line in changes)
        if commit == "(initial)":
            return Origin(git_dirty=is_dirty)
        changed = self._git("diff-index", "--name-only", "-z", "--relative", "HEAD").split("\0") if is_dirty else []
        kinds = {Path(name).suffix for name in sent}  # Not notebooks, or data.
        gone = [name for name in changed if Path(name).suffix in kinds and not os.path.lexists(self.root / name)]
        diff = ""
        if names := [name for name in changed if name in sent] + gone:
            patch = ["diff-index", "--patch", "--irreversible-delete", "--relative", "HEAD"]
            diff = self._git("--literal-pathspecs", *patch, "--", *names)
        return Origin(git_commit=commit, git_dirty=is_dirty, diff=diff)

    def _git(self, *arguments: str) -> str:
        try:
            done = subprocess.run(["git", "--no-optional-locks", *arguments], cwd=self.root, capture_output=True)
        except FileNotFoundError:
            raise Refused("only git can tell which files are ignored, and must not be sent. Install it.") from None
        if done.returncode:
            raise Refused(f"git cannot tell which files to send: {done.stderr.decode(errors='replace').strip()}")
        return os.fsdecode(done.stdout)


def _is_mentioned(path: Path, texts: Iterable[bytes]) -> bool:
    name = re.escape(os.fsencode(path.name))
    if path.suffix == ".py":
        name += rb"|(import|from)\s[\w.]*\b" + re.escape(os.fsencode(path.stem)) + rb"\b"
    return any(re.search(name, text) for text in texts if os.fsencode(path.stem) in text)


def checksum(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
