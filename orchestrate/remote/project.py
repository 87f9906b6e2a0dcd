"""The project on the laptop: where it is, which of its files go to a host, and the state of their git repository."""

import os
import re
import shutil
import subprocess
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

from orchestrate.launch import named_files, snapshot, sources
from orchestrate.launch.request import Origin
from orchestrate.remote.messages import File, Manifest, checksum
from orchestrate.remote.ssh import Place
from orchestrate.runs.settings import Settings
from orchestrate.util import git
from orchestrate.util.errors import Refused
from orchestrate.util.system import PACKAGE

_NO_DATA = re.compile(r"\..*|__pycache__|outputs|multirun|v?env|docs|LICENSE|Makefile|.*\.(md|ipynb|lock|egg-info)")
_NO_GIT = "only git can tell which files are ignored, and must not be sent. Install it."


@dataclass(frozen=True)
class Shipment:
    manifest: Manifest
    contents: dict[str, bytes]  # By checksum. Each file is read once, so an edit meanwhile changes nothing.


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def here(cls) -> "Project":
        try:
            return cls(sources.project_of(Path.cwd()))
        except OSError:  # The working directory is gone, or closed to us. A subcommand may still name a run's folder.
            return cls(Path("/"))

    def place(self, text: str) -> Place:
        return Place.parse(text, f"orchestrate-projects/{self.root.name.replace(':', '-')}")

    def cwd(self) -> str:
        return os.path.relpath(Path.cwd(), self.root)

    def mode(self) -> int:
        return self.root.stat().st_mode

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
            raise Refused(_NO_GIT)
        also = {self.root / name for name in named if (self.root / name).is_file()}
        found = snapshot.contents_of(self.root, also, named_files.files_in(words, os.getcwd()), words)
        snapshot.require_within_limits(self.root, found.copied, max_mb)
        modes = found.copied | sources.modes(self.root, also)
        ignored_clones = self._ignored_clones(modes)

        listed = {}
        contents = {}
        for path in sorted(modes):
            if path in also or ignored_clones.isdisjoint(path.parents):
                data = path.read_bytes()
                file = File(checksum(data), modes[path])
                listed[str(path.relative_to(self.root))] = file
                contents[file.checksum] = data

        launcher = self.name_of(PACKAGE.parent / "launch.py")
        mentioned = [path for path in sorted(found.withheld - also) if _is_mentioned(path, contents.values())]
        manifest = Manifest(
            listed,
            launcher=launcher if launcher in listed else None,
            left_out=self._left_out(listed),
            withheld=[str(path.relative_to(self.root)) for path in mentioned],
        )
        return Shipment(manifest, contents)

    def _ignored_clones(self, paths: Iterable[Path]) -> set[Path]:
        """Return the other repositories that the project ignores. Within itself, such a clone ignores nothing."""
        folders = {folder for path in paths for folder in path.parents if self.root in folder.parents}
        return git.ignored(self.root, [folder for folder in folders if (folder / ".git").exists()])

    def _left_out(self, sent: Collection[str]) -> list[str]:
        tops = {Path(name).parts[0] for name in sent}
        return sorted(name for name in os.listdir(self.root) if name not in tops and not _NO_DATA.fullmatch(name))

    def origin(self, sent: Collection[str]) -> Origin:
        try:
            if not git.is_in_git(self.root):
                return Origin()
            commit, is_dirty = git.status(self.root)
            return Origin(commit, is_dirty, self._diff(sent) if commit and is_dirty else "")
        except FileNotFoundError:
            raise Refused(_NO_GIT) from None
        except subprocess.CalledProcessError as error:
            said = error.stderr.decode(errors="replace").strip()
            raise Refused(f"git cannot tell which files to send: {said}") from None

    def _diff(self, sent: Collection[str]) -> str:
        """Return a patch that has only files that are sent, and of a deleted one only the name."""
        changed = self._git("diff-index", "--name-only", "-z", "--relative", "HEAD").split("\0")
        kinds = {Path(name).suffix for name in sent}  # Not notebooks, or data.
        gone = [name for name in changed if Path(name).suffix in kinds and not os.path.lexists(self.root / name)]
        names = [name for name in changed if name in sent] + gone
        if not names:
            return ""
        patch = ["diff-index", "--patch", "--irreversible-delete", "--relative", "HEAD"]
        return self._git("--literal-pathspecs", *patch, "--", *names)

    def _git(self, *arguments: str) -> str:
        done = git.run(self.root, list(arguments))
        done.check_returncode()
        return os.fsdecode(done.stdout)


def _is_mentioned(path: Path, texts: Iterable[bytes]) -> bool:
    name = re.escape(os.fsencode(path.name))
    if path.suffix == ".py":
        name += rb"|(import|from)\s[\w.]*\b" + re.escape(os.fsencode(path.stem)) + rb"\b"
    return any(re.search(name, text) for text in texts if os.fsencode(path.stem) in text)
