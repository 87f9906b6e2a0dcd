"""GPU leases, shared by all of one user's launches. A lease is a lock on a file, so it ends with its holder."""

import contextlib
import os
import stat
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from orchestrate.runs import files
from orchestrate.util import gpus
from orchestrate.util.errors import Refused
from orchestrate.util.gpus import Gpu

FOLDER_VARIABLE = "ORCHESTRATE_LEASE_DIR"


@dataclass
class Lease:
    gpus: list[Gpu] = field(default_factory=list)
    leased: list[Gpu] = field(default_factory=list)  # Other jobs hold these.
    foreign: list[Gpu] = field(default_factory=list)  # Someone else computes on these.
    _fds: list[int] = field(default_factory=list)

    def close(self) -> None:
        """The lease lasts until every process that inherited it has let go."""
        while self._fds:
            os.close(self._fds.pop())


def folder() -> Path:
    """Return the folder of the leases. It is not under TMPDIR, which differs between one user's shells."""
    path = Path(os.environ.get(FOLDER_VARIABLE) or f"/tmp/orchestrate-{os.geteuid()}")
    fix = f"Set {FOLDER_VARIABLE} to a folder of your own, the same in all your shells."
    try:
        path.mkdir(0o700, parents=True, exist_ok=True)
    except OSError as error:
        raise Refused(f"cannot make {path} for GPU leases ({error.strerror}). {fix}") from None
    found = path.lstat()
    if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid() or found.st_mode & 0o022:
        raise Refused(f"{path}, which holds GPU leases, is a link or can be written by others. {fix}")
    return path


def acquire(count: int, sharers: int) -> Lease:
    """Lease up to `count` GPUs, each shared by at most `sharers` jobs. Idle ones come first."""
    return _acquire(gpus.available(), count, sharers, avoids_others=not gpus.named_by_user())


def acquire_idle_first(count: int, sharers: int) -> Lease:
    """As `acquire`, but GPUs on which another process computes are taken too if there are no others."""
    candidates = gpus.available()
    lease = _acquire(sorted(candidates, key=lambda gpu: bool(gpu.pids)), count, sharers, avoids_others=False)
    lease.gpus.sort(key=candidates.index)
    return lease


def acquire_named(ids: list[str], sharers: int) -> Lease:
    """Lease just those GPUs, whoever else computes on them."""
    named = list({_key(gpu): gpu for gpu in gpus.describe(ids)}.values())
    return _acquire(named, len(named), sharers, avoids_others=False)


def _acquire(candidates: list[Gpu], count: int, sharers: int, avoids_others: bool) -> Lease:
    lease = Lease()
    place = folder()
    with _one_at_a_time(place):
        for slot in range(sharers):
            for gpu in candidates:
                if len(lease.gpus) < count and gpu not in (*lease.gpus, *lease.foreign):
                    _take(lease, place / _key(gpu), gpu, slot if sharers > 1 else None, avoids_others)
        lease.leased = [gpu for gpu in candidates if gpu not in (*lease.gpus, *lease.foreign)]
        if len(lease.gpus) < count:
            lease.close()
    lease.gpus.sort(key=candidates.index)
    return lease


def _key(gpu: Gpu) -> str:
    """Within an allocation, Slurm may number the GPUs from 0 again."""
    place = os.environ.get("SLURM_JOB_ID", "any") + os.environ.get("SLURMD_NODENAME", "")
    return (gpu.uuid or f"{place}-{gpu.id}").replace("/", "_")


def _take(lease: Lease, path: Path, gpu: Gpu, slot: int | None, avoids_others: bool) -> None:
    whole = _lock(path)
    if whole is not None and gpu.pids and avoids_others:
        os.close(whole)
        lease.foreign.append(gpu)
        return
    fds = [whole]
    if slot is not None:
        if whole is not None:
            os.close(whole)
        fds = [_lock(path, is_shared=True), _lock(path.with_name(f"{path.name}.{slot}"))]
    held = [fd for fd in fds if fd is not None]
    if len(held) == len(fds):
        lease.gpus.append(gpu)
        lease._fds += held
    else:
        for fd in held:
            os.close(fd)


def _lock(path: Path, is_shared: bool = False) -> int | None:
    fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600)
    if files.flock(fd, is_shared, wait=False):
        return fd
    os.close(fd)
    return None


@contextlib.contextmanager
def _one_at_a_time(place: Path) -> Iterator[None]:
    """Else two launches could each take half of what both need."""
    with (place / "turn").open("w") as file:
        files.flock(file)
        yield
