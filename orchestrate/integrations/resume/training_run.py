"""Follows one call of Lightning's `fit` or the Trainer's `train`: resumes it, and writes its later resume points."""

import contextlib
import functools
import os
import sys
import time
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from orchestrate.integrations import common
from orchestrate.integrations.resume import loops, points, seeding, traits
from orchestrate.integrations.resume.checkpoint_tensors import files_of
from orchestrate.integrations.resume.choosing import MEASURED_LATE, Call, Chooser
from orchestrate.integrations.resume.curves import Curves
from orchestrate.integrations.resume.data_place import DataPlace
from orchestrate.integrations.resume.live_state import LiveState
from orchestrate.integrations.resume.points import Loaded, ResumePoint
from orchestrate.integrations.resume.saves import Entry, Saves
from orchestrate.integrations.resume.traits import Traits
from orchestrate.runs import files
from orchestrate.runs.folder import RunFolder, shown
from orchestrate.runs.records import Job
from orchestrate.training import fingerprints, metrics
from orchestrate.util import caveats, environment

# The records that follow the program's own saves may take this much CPU time, and then this share of the training's.
_FREE_S = 2
_SHARE = 0.02
_SPARE_BYTES = 300 << 20  # Such a record may be this much larger than the checkpoint that it follows.


@dataclass(frozen=True)
class _Begun:
    traits: Traits
    seed: int | None
    contents: str


_begun: list[tuple[_Begun, str]] = []  # The calls of this attempt, each with the description of its data.
_used: set[str] = set()


@functools.cache
def _saves(file: Path) -> Saves:
    return Saves(file)


class TrainingRun:
    """All ranks of the team call the same methods."""

    def __init__(self, team: common.Team, run: RunFolder, job: Job, live: LiveState, argument: str) -> None:
        self._live = live
        self._run = run
        self._job = job
        self._team = team
        self._curves = Curves(run, job)
        self._saves_file = run.metrics(job.number) / f"saves-{common.job_position()[0]}.txt"
        self._attempt = int(os.environ.get(environment.ATTEMPT, 0))
        self._loops = loops.around_the_call()
        known = traits.of({traits.LINES: traits.calling_lines(), traits.RANKS: team.size})
        has_run = any(each.traits[traits.LINES] == known[traits.LINES] for each, _ in _begun)
        is_in_loop = bool(self._loops) or has_run
        self.call = Call(known, seeding.origin_of(job), is_in_loop, seeding.programs_seed(), argument)
        self._chooser = Chooser(team, self.call, _used)
        self.loaded: Loaded | None = None  # What the call is about to resume from.
        self._points: list[ResumePoint] = []  # The latest of each kind.
        self._template: ResumePoint | None = None  # What its points share, from the first step on.
        self.find_needed: Callable[[], list[Path]] = list  # Small files that a resume must find unchanged.
        self._curve = 0
        self._began = time.monotonic()
        self._recording_s = 0.0
        self._computing_s = 0.0

    @property
    def is_same_code(self) -> bool:
        return bool(self.loaded and self.loaded.point.origin == self.call.origin)

    @property
    def is_restarted(self) -> bool:
        return self._attempt > 0

    def note_turn(self, folders: Collection[str], hyperparameters: Mapping[str, Any]) -> None:
        self.call.turn = loops.turn(self._loops, folders, hyperparameters)

    def choose_early(self) -> None:
        self._resume_from(self._chooser.choose_early())

    def choose(self, peek_at_data: Callable[[], tuple[Traits, DataPlace]]) -> None:
        self._resume_from(self._chooser.choose(peek_at_data))
        self._points += self._chooser.outdated

    def begin(self, step: int, data: DataPlace, folders: Collection[str], overwrites: bool) -> None:
        """Call it once the traits are complete. The training is about to take the step after `step`.

        A framework that `overwrites` its files needs no room made for them when a finished training runs again.
        """
        if self._template:  # The Trainer begins again to try a smaller batch.
            return
        self._template = self._new_template(data)
        if common.job_position()[0] == 0:
            self._curve = self._curves.begin(self.call.traits, step)
        self._curve = self._team.from_first(self._curve)
        metrics.begin_fit(self._curve)
        if self._team.rank == 0 and self.is_restarted:
            self._set_aside_stale_checkpoints(step, folders, overwrites)

    def check(self, differing: list[str]) -> None:
        """Fail on all ranks if the state of any differs. Call it before the first resumed step."""
        assert self.loaded
        point = self.loaded.point
        self.loaded = None
        of_all_ranks = [each for parts in self._team.gather(differing) for each in parts]
        regardless = f"{fingerprints.REGARDLESS}. To start the training again, remove {point.file('json')}"
        fingerprints.require_same(of_all_ranks, point.path, regardless)

    def note_save(self, checkpoint: Path, step: int) -> None:
        """The program is about to write a checkpoint."""
        if self._team.rank == 0:
            self._saves.add(replace(self._entry(), path=points.relative(checkpoint), step=step))

    def record_interruption(
        self, name: str, step: int, checkpoint: Path, content: dict[str, Any], is_programs: bool
    ) -> None:
        """Call it when an interruption's checkpoint is whole. Until the record is written, the earlier one holds."""
        caveats.withdraw(*self._chooser.unmatched_warnings)  # Their calls may come in the next attempt.
        self._write_rank_file(name, content | {"live": self._live.share(content["live"])})
        self._team.gather(None)
        if self._team.rank == 0:
            self._commit(self._new_point(name, step, checkpoint, is_programs))
        self._team.gather(None)  # No rank may end before that is done.

    def record_periodic(self, step: int, checkpoint: Path, capture: Callable[[], dict[str, Any]]) -> None:
        """Make one of the program's own checkpoints good for an exact resume, where that costs little."""
        began = time.monotonic()
        began_computing = time.thread_time()
        has_time = self._computing_s < _FREE_S or self._recording_s < _SHARE * (began - self._began)
        plan = None
        if self._team.rank == 0 and has_time:
            with contextlib.suppress(OSError):  # The checkpoint may have gone to a server, or be removed already.
                size = sum(file.stat().st_size for file in files_of(checkpoint))
                plan = points.free_name(points.PERIODIC), size + _SPARE_BYTES, points.signature_of(checkpoint)
        plan = self._team.from_first(plan)
        if plan is None:
            return
        name, most_bytes, signature = plan
        is_whole = self._write_periodic(name, most_bytes, capture)
        with contextlib.suppress(OSError):
            if self._team.rank == 0 and is_whole:
                self._commit(replace(self._new_point(name, step, checkpoint, is_programs=True), signature=signature))
            elif self._team.rank == 0:
                points.remove_rank_files(name)
        self._recording_s += time.monotonic() - began
        self._computing_s += time.thread_time() - began_computing

    def _write_periodic(self, name: str, most_bytes: int, capture: Callable[[], dict[str, Any]]) -> bool:
        """The training can do without this record, so neither a full disk nor an odd object may fail it."""
        content: dict[str, Any] = {}
        with contextlib.suppress(Exception):
            content = capture()
        if not all(self._team.gather(bool(content) and content["live"].is_restorable)):
            return False
        content["live"] = self._live.share(content["live"])
        is_written = False
        if content["live"].size <= most_bytes:
            with contextlib.suppress(Exception):
                self._write_rank_file(name, content)
                is_written = True
        return all(self._team.gather(is_written))

    def _write_rank_file(self, name: str, content: dict[str, Any]) -> None:
        points.write_rank_file(name, self._team.rank, content)
        if not self.call.is_in_loop:  # A loop that draws each turn's settings must not draw the first turn's again.
            seeding.keep(self._run, self._job)

    def move_aside(self, folder: Path, prefix: str) -> None:
        """Rename the interruptions' checkpoints in a folder, this call's or a later one's, that are ours alone."""
        if self._team.rank == 0:
            for point in points.recorded()[0]:
                is_in_the_way = point.path.parent == folder and not point.path.name.startswith(prefix)
                if is_in_the_way and points.is_ours(point) and points.is_unchanged(point):
                    self._move(point, folder / f"{prefix}{os.urandom(4).hex()}-{point.path.name}")
        self._team.gather(None)

    def _move(self, point: ResumePoint, path: Path) -> None:
        point.path.rename(path)
        moved = replace(point, checkpoint=points.relative(path))
        files.write(point.file("json"), moved)
        self._points = [moved if each.name == point.name else each for each in self._points]
        self._chooser.note_move(point, moved)

    def finish(self) -> None:
        """The training has run to its end, so no other may take its checkpoints."""
        if self._team.rank == 0:
            for point in self._points:
                points.retire(point)
            if self._template and self._saves.entries:
                self._saves.add(self._entry())
        if self._team.from_first(self._team.rank == 0 and not points.recorded()[0]):
            seeding.drop(self._run, self._job)
        if self._template and common.job_position()[0] == 0:
            self._curves.finish(self._curve)

    @property
    def _saves(self) -> Saves:
        return _saves(self._saves_file)

    def _resume_from(self, point: ResumePoint | None) -> None:
        if point is None:
            return
        # A program that names a file needs it at each start. The Trainer's folders are found by listing, and must go.
        if self.call.names(point.path) and point.path.suffix == ".ckpt":
            point = replace(point, is_programs=True)
        self.loaded = Loaded(point, self._team.rank)
        self._points = [point]
        metrics.note_resume()
        if self._team.rank != 0:
            return
        others = [each for each in points.recorded()[0] if each.name != point.name]
        self._points += [each for each in others if point.name == each.follows or each.name == point.follows]
        for each in self._points:
            _used.add(each.name)
            self._chooser.withdraw_warning(each)
        print(f"resuming after step {point.step}, from {shown(point.path)}", file=sys.stderr)
        changed = [name for name in traits.differences(self.call.traits, point.identity) if name != traits.LINES]
        if changed:
            caveats.warn(
                f"the training has resumed, although this attempt gave it other values in {', '.join(changed)}"
            )

    def _new_template(self, data: DataPlace) -> ResumePoint:
        call = self.call
        contents, description = data.describe()
        begun = _Begun(call.traits, call.seed, contents)
        of_twins = [theirs for each, theirs in _begun if each == begun]
        _begun.append((begun, description))
        return ResumePoint(
            name="",
            identity=call.traits,
            step=0,
            checkpoint="",
            first_rank=common.job_position()[0],
            had_twin=description in of_twins,
            origin=call.origin,
            is_in_loop=call.is_in_loop,
            turn=call.turn,
            seed=call.seed,
            needs_same_paths=bool(of_twins) or any(each.needs_same_paths for each in self._points),
            has_rank_files=True,
        )

    def _new_point(self, name: str, step: int, checkpoint: Path, is_programs: bool) -> ResumePoint:
        assert self._template
        return replace(
            self._template,
            name=name,
            step=step,
            checkpoint=points.relative(checkpoint),
            is_programs=is_programs,
            needs={points.relative(file): points.checksum_of(file) for file in self.find_needed()},
            saves=len(self._saves.entries),
            follows=next((each.name for each in self._points if not each.is_periodic), None),
        )

    def _commit(self, point: ResumePoint) -> None:
        """An interruption's checkpoint outlasts the periodic records, as the program may replace their files."""
        files.write(point.file("json"), point)
        _used.add(point.name)
        earlier = self._points
        self._points = [point]
        for each in earlier:
            if point.is_periodic and not each.is_periodic:
                self._points.append(each)
            else:
                points.retire(each)

    def _entry(self) -> Entry:
        parts = {traits.LINES}
        if self.call.is_in_loop:
            parts = self.call.traits.keys() - MEASURED_LATE
        return Entry("".join(self.call.traits[name] for name in sorted(parts)), self.call.origin, self._attempt)

    def _set_aside_stale_checkpoints(self, step: int, folders: Collection[str], overwrites: bool) -> None:
        """Set aside the checkpoints that an earlier attempt has saved past the place where this one begins."""
        call = self.call
        waiting = [point for point in points.recorded()[0] if point.name not in _used and not point.is_periodic]
        if any(call.needs_evidence(point) and not call.differences(point) for point in waiting):
            return  # Another turn of the loop may yet resume, and need those files.
        is_known = not call.is_in_loop or call.turn is not None
        known = self.loaded.point.saves if self.loaded else None
        earlier = self._saves.of_earlier_attempts(self._entry(), with_finished=is_known and not overwrites)
        own_folders = set(map(os.path.abspath, folders))
        stale = []
        for path, (number, entry) in earlier.items():
            is_later = entry.step > step if known is None else number >= known
            if is_later and not call.names(path) and {str(path.parent), os.path.realpath(path.parent)} & own_folders:
                stale.append(path)
        self._saves.set_aside(stale, self._entry())
        if earlier and step == 0:
            print("the training starts again from step 0, as no checkpoint of it can be resumed", file=sys.stderr)
        if stale:
            names = ", ".join(path.name for path in stale[:3])
            print(f"renamed to abandoned-*, as an earlier attempt has left them: {names}", file=sys.stderr)
