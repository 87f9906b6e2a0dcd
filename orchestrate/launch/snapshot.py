"""Copies the project's code and configs, so that later edits reach no job. `job/view/` shows the copies to a job.

A file that may hold a secret is copied only if the launch names it. Otherwise a marker stands for it.
"""

import contextlib
import json
import os
import urllib.parse
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from orchestrate.job.view.snapshot import CODE, WITHHELD, stamp
from orchestrate.launch import named_files, sources
from orchestrate.runs import files, find, provenance, upgrade
from orchestrate.runs.folder import LaunchFolder, real
from orchestrate.runs.records import Program
from orchestrate.util import git, system
from orchestrate.util.errors import Refused

MAX_ENTRIES = 20_000
_SMALL_FOLDER = 200  # A config that an argument names is copied from a folder without code, if that has no more files.


@dataclass(frozen=True)
class Wanted:
    """What a launch needs beyond the usual sources."""

    words: Sequence[str] = ()  # The overrides and arguments, which may name files and choose configs.
    files: Collection[str] = ()  # Files to copy whatever they are.
    folders: Sequence[str] = ()


@dataclass(frozen=True)
class Contents:
    """The sources under one root folder."""

    copied: dict[Path, int]  # Each has the permissions for its copy.
    withheld: set[Path]
    private: set[Path]  # Files that are copied although only their owner may read them.
    linked_folders: list[Path]


@dataclass(frozen=True)
class Written:
    roots: dict[str, str]  # The name of each root folder's copy.
    checksums: dict[str, str]


@dataclass(frozen=True)
class Snapshot:
    roots: dict[Path, Contents]
    notes: list[str] = field(default_factory=list)

    def write(self, launch: LaunchFolder, earlier: Sequence[LaunchFolder]) -> Written:
        names = {str(root): f"{index}-{root.name}" for index, root in enumerate(self.roots)}
        writer = _Writer(launch, earlier)
        for root, contents in self.roots.items():
            top = launch.code / names[str(root)]
            top.mkdir(parents=True)
            top.chmod(top.stat().st_mode & (sources.mode_of(root, real(top).parents) | 0o700))
            for path, mode in contents.copied.items():
                writer.copy(path, mode, f"{top.name}/{_inside(root, path)}")
            for path in contents.withheld:
                writer.mark(path, f"{top.name}/{_inside(root, path)}{WITHHELD}")
        return writer.finish(names)


@dataclass(frozen=True)
class EarlierSnapshot:
    """The snapshot of an earlier launch, for a new one to have too."""

    source: LaunchFolder

    def write(self, launch: LaunchFolder, earlier: Sequence[LaunchFolder]) -> Written:
        if self.source.copied.exists():
            names = json.loads(self.source.copied.read_bytes())
        else:
            names = upgrade.copied_files(self.source)
        roots = self.source.program().snapshot
        for name in roots.values():
            (launch.code / name).mkdir(parents=True)
            with contextlib.suppress(FileNotFoundError):  # A root without sources may have no copy.
                (launch.code / name).chmod((self.source.code / name).stat().st_mode | 0o700)
        writer = _Writer(launch, earlier)
        for name in names:
            writer.copy(self.source.code / name, (self.source.code / name).stat().st_mode & 0o777, name)
        upgrade.copy_data_links(self.source, launch)
        return writer.finish(roots)


class _Writer:
    """Puts files into a launch's `code` folder. It reads each once, as every call may be one to a file server."""

    def __init__(self, launch: LaunchFolder, earlier: Sequence[LaunchFolder]) -> None:
        self._launch = launch
        self._code = str(launch.code)
        self._earlier = [each.code for each in earlier]
        self._folders: set[str] = set()
        self._checksums: dict[str, str] = {}

    def copy(self, source: Path, mode: int, name: str) -> None:
        """A copy has its source's time. One that an earlier launch of the run has too is a hard link to that."""
        modified = source.stat().st_mtime_ns
        data = files.read_unnoticed(source)
        copy = self._place(name, data)
        for twin in (code / name for code in self._earlier):
            with contextlib.suppress(OSError):  # There is no such twin, or the file system has no hard links.
                if twin.lstat().st_mode & 0o777 == mode and twin.read_bytes() == data:
                    os.link(twin, copy)
                    return
        files.write_new(copy, data, mode)
        os.utime(copy, ns=(modified, modified))

    def mark(self, source: Path, name: str) -> None:
        data = stamp(str(source)).encode()
        files.write_new(self._place(name, data), data, 0o666)

    def finish(self, roots: dict[str, str]) -> Written:
        self._launch.copied.write_text(json.dumps(list(self._checksums)))
        origins = {top: (index, os.path.basename(root)) for index, (root, top) in enumerate(roots.items())}
        checksums = {}
        for stored, checksum in self._checksums.items():
            top, _, inside = stored.partition("/")
            if top in origins and (name := provenance.name_of(*origins[top], inside)):
                checksums[name] = checksum
        return Written(roots, checksums)

    def _place(self, name: str, data: bytes) -> str:
        """Note the file, and return the path that is ready for it."""
        self._checksums[name] = provenance.checksum(data)
        path = f"{self._code}/{name}"
        if (folder := os.path.dirname(path)) not in self._folders:
            os.makedirs(folder, exist_ok=True)
            self._folders.add(folder)
        return path


def _inside(root: Path, path: Path) -> str:
    """`Path.relative_to` would take longer than it does to copy a small file."""
    return "/".join(path.parts[len(root.parts) :])


def survey(program: Program, max_mb: float, wanted: Wanted, must_fit: bool = True) -> Snapshot:
    """Look at the program's project, other source on the path, and the `wanted` folders.

    A folder that is too large has only markers, unless it is the project and that `must_fit`.
    """
    is_found_from_cwd = program.kind in ("module", "function") or program.runner
    project = sources.project_of(Path(program.cwd if is_found_from_cwd else os.path.dirname(program.target)))
    extra = [*map(os.path.abspath, filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep)))]
    if program.kind == "function":
        extra += program.sys_path[:2]
    elif os.path.isabs(program.target) and not program.runner:  # The program may be a link, or another project's.
        extra += [program.sys_path[0], *filter(_is_in_a_project, [program.cwd])]
    roots = _outermost([project, *map(Path, [*extra, *wanted.folders]), *_editable_installs(program.sys_path)], project)
    named = named_files.files_in([program.target, *program.argv, *wanted.words], program.cwd)
    also = {*map(Path, wanted.files), *filter(_is_config_among_few_files, named), Path(program.target)}
    found = {}
    notes = []
    for root in roots:
        # Jobs run their submission's copy of our package. Its source is on record only where it is the project's.
        skipped = [] if root == project else [system.installed_package()]
        contents = found[root] = contents_of(root, also, named, [*program.argv, *wanted.words], skipped)
        try:
            require_within_limits(root, contents.copied, max_mb)
        except Refused:
            if root == project and must_fit:
                raise
            notes.append(f"{root} is too large to copy, so a job fails if code that it needs changes there")
            code = {path for path in (*contents.copied, *contents.withheld) if path.name.endswith(CODE)}
            found[root] = replace(contents, copied={}, withheld=code)
            if len(code) > MAX_ENTRIES:
                notes[-1] = (
                    f"warning: {root} has over {MAX_ENTRIES:,} source files, so it is not in the snapshot, and jobs "
                    "see later changes to it"
                )
                del found[root]
        linked = [each for each in map(real, contents.linked_folders) if not sources.is_installed(each)]
        roots += [each for each in linked if not any(each.is_relative_to(real(known)) for known in roots)]
    return Snapshot(found, notes)


def _is_in_a_project(folder: str) -> bool:
    return find.is_project(sources.project_of(Path(folder)))


def _is_config_among_few_files(path: Path) -> bool:
    if path.suffix != ".json" or any(part.startswith(".") or part == "outputs" for part in path.parts[-4:]):
        return False
    return path.stat().st_size < 1 << 18 and len(os.listdir(path.parent)) <= _SMALL_FOLDER


def _outermost(roots: list[Path], keep: Path) -> list[Path]:
    roots = [root for root in dict.fromkeys(roots) if root.is_dir() and not sources.is_installed(root)]
    return [root for root in roots if root == keep or not any(other in root.parents for other in roots)]


def _editable_installs(sys_path: list[str]) -> Iterator[Path]:
    for record in (path for entry in sys_path for path in Path(entry).glob("*.dist-info/direct_url.json")):
        origin = json.loads(record.read_bytes())
        if origin.get("dir_info", {}).get("editable"):
            yield Path(urllib.parse.unquote(urllib.parse.urlparse(origin["url"]).path))


def contents_of(
    root: Path, also: Collection[Path], named: Collection[Path], words: Sequence[str], skipped: Collection[Path] = ()
) -> Contents:
    """The files in `also` are copied whatever they are, and those that are `named` if they are sources."""
    paths = list(sources.under(root, also, skipped))
    linked_folders = [path for path in paths if path.is_dir()]
    modes = sources.modes(root, set(paths).difference(linked_folders))
    private = sources.private(modes)
    withheld = private | {path for path in modes if path.name.endswith(".env")}
    with contextlib.suppress(FileNotFoundError):  # Without git, nothing is ignored.
        withheld |= git.ignored(root, modes)
    withheld -= {*also, *named}
    withheld -= named_files.composed(withheld, modes.keys() - withheld, words)
    withheld |= {path for path in modes if sources.is_compiled(path)}
    copied = {path: modes[path] for path in sorted(modes, key=str) if path not in withheld}
    return Contents(copied, withheld, private - withheld, linked_folders)


def require_within_limits(root: Path, paths: Collection[Path], max_mb: float) -> None:
    if len(paths) > MAX_ENTRIES:
        counts = Counter(path.parts[len(root.parts)] for path in paths)
        raise _too_large(root, f"{MAX_ENTRIES:,} files", counts, "")
    sizes: Counter[str] = Counter()
    for path in paths:
        sizes[path.parts[len(root.parts)]] += path.stat().st_size
    if sizes.total() > max_mb * 1e6:
        raise _too_large(root, f"{max_mb:g} MB", sizes, "raise hydra.launcher.snapshot_max_mb, ")


def _too_large(root: Path, limit: str, parts: Counter[str], other_fix: str) -> Refused:
    return Refused(
        f"the snapshot of {root} is over {limit}; the largest part is {parts.most_common(1)[0][0]}. "
        f"Move that out or have git ignore it, {other_fix}or set hydra.launcher.snapshot=false."
    )


def todays_checksums(program: Program, max_mb: float, wanted: Wanted) -> dict[str, str]:
    """Return the checksums that a snapshot would have. Where none can be taken, only the program counts."""
    with contextlib.suppress(Refused, OSError):
        found = {}
        roots = survey(program, max_mb, wanted, must_fit=False).roots
        for index, (root, contents) in enumerate(roots.items()):
            for path in contents.copied:
                if name := provenance.name_of(index, root.name, _inside(root, path)):
                    found[name] = provenance.checksum(files.read_unnoticed(path))
            for path in contents.withheld:
                if name := provenance.name_of(index, root.name, _inside(root, path) + WITHHELD):
                    found[name] = provenance.checksum(stamp(str(path)).encode())
        return found
    if not os.path.isfile(program.target):
        return {}
    return provenance.checksums({os.path.basename(program.target): Path(program.target)})
