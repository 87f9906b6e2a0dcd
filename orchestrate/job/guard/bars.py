"""Finds the job's progress in its output: tqdm's bars, and lines with words such as `step 30/200`.

A bar that counts one epoch says nothing of the job's end, and one that loads data nothing of its training.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Enum, auto

from orchestrate.job.guard.pace import Pace

_CURSOR_UP = "\x1b[A"  # A bar that is drawn below another ends with this.
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")
_MAY_BE_A_BAR = re.compile(r"\d ?/ ?\d|\d(?:it|batch|step) \[")
_TQDM = re.compile(r"\d%(?:\|[^|]*\|)? *(?P<step>\d{1,15})/(?P<total>\d{1,15}) \[")
_ENDLESS_TQDM = re.compile(r"\b(?P<step>\d{1,15})(?:it|batch|step) \[\d+:\d\d(?P<total>)")
_IN_WORDS = re.compile(r"(?i)(?<![a-z])(?:step|iter|iteration)[:= \[]+(?P<step>\d{1,15}) ?/ ?(?P<total>\d{1,15})\b")
_EPOCH = re.compile(r"(?i)epoch[:= \[]*(\d{1,9})(?: ?/ ?(\d{1,9}))?")
_OTHER_WORK = re.compile(
    r"(?i)\W*(eval|val(id|\b)|test|predict|sanity|finding|download|upload|load|fetch|resolv|extract|read|writ|sav"
    r"|map\b|filter|cast|tokeniz|prepar|pre-?process|scan|index|cach|captur|compil|build|install)"
)
_OF_DATA = re.compile(r"(examples|files|shards|B)/s|s/ ?(examples|files|shards)")
_LONGEST_LINE = 1000
_MOST_BARS = 64
_QUESTIONS = 5  # The program's stack is asked so often whether a bar lies within a loop.


class Span(Enum):
    UNKNOWN = auto()
    JOB = auto()  # The bar counts all of the job's steps.
    EPOCH = auto()  # The bar begins again and again.


@dataclass(frozen=True)
class _Drawing:
    step: int
    total: int | None
    label: str
    is_tqdm: bool
    is_nested: bool


@dataclass
class Bar:
    length: int | None
    is_tqdm: bool
    first_epoch: int | None  # The number in the first label, as in `Epoch 1/5`.
    span: Span = Span.UNKNOWN
    position: int = 0
    steps_before: int = 0  # The steps of the rounds before it last began again.
    epoch: int | None = None
    epochs: int | None = None
    questions: int = 0
    pace: Pace = field(default_factory=Pace)

    @property
    def steps_seen(self) -> int:
        return self.steps_before + self.position

    @property
    def counts_the_job(self) -> bool:
        """Without other evidence, a bar is taken at its word, unless it names an epoch."""
        return self.span is Span.JOB or (self.span is Span.UNKNOWN and self.epoch is None)

    def move(self, drawing: _Drawing) -> None:
        named = _EPOCH.search(drawing.label)
        epoch = int(named[1]) if named else None
        if drawing.step < self.position:
            self.span = Span.EPOCH
            self.steps_before += self.length or self.position
        elif self.span is Span.UNKNOWN and self.epoch not in (None, epoch) and 0 < self.position != self.length:
            self.span = Span.JOB  # The count runs on through the epochs.
        self.position = drawing.step
        self.epoch = epoch
        self.epochs = int(named[2]) if named and named[2] else None


class Bars:
    def __init__(self, span_by_stack: Callable[[], Span]) -> None:
        self._span_by_stack = span_by_stack
        self._bars: dict[tuple[bool, int | None], Bar] = {}  # The one that has moved last comes last.
        self._nested: _Drawing | None = None  # The latest drawing, if that was of a nested bar.

    def read(self, pieces: Iterable[tuple[float, str]]) -> None:
        """Take new output, in pieces with their times."""
        latest = None
        for time, text in pieces:
            moved = [self._move(drawing) for drawing in _drawings(text) if not self._is_of_an_inner_bar(drawing)]
            for bar in moved:
                bar.pace.add(bar.steps_seen, time)
                latest = bar
        if latest:
            self._ask_the_stack(latest)

    def _move(self, drawing: _Drawing) -> Bar:
        key = drawing.is_tqdm, drawing.total
        bar = self._bars.pop(key, None) or _new_bar(drawing)
        bar.move(drawing)
        self._bars[key] = bar
        if len(self._bars) > _MOST_BARS:
            del self._bars[next(iter(self._bars))]
        return bar

    def _is_of_an_inner_bar(self, drawing: _Drawing) -> bool:
        """tqdm draws an inner bar for the last time in the place of the outer one."""
        before = self._nested
        self._nested = drawing if drawing.is_nested else None
        return drawing.is_nested or bool(before and before.total == drawing.total == drawing.step)

    def _ask_the_stack(self, bar: Bar) -> None:
        if bar.is_tqdm and bar.span is Span.UNKNOWN and bar.position != bar.length and bar.questions < _QUESTIONS:
            bar.questions += 1
            bar.span = self._span_by_stack()

    def best(self) -> Bar | None:
        """Return the bar that says most of the job. Of an epoch's bars, the longest is the training's."""
        bars = list(reversed(self._bars.values()))
        of_the_job = [bar for bar in bars if bar.counts_the_job]
        of_epochs = [bar for bar in bars if not bar.counts_the_job]
        for bar in of_the_job:
            if bar.position != bar.length or bar is bars[0]:
                return bar
        if of_epochs:
            return max(of_epochs, key=lambda bar: bar.length or 0)
        return next(iter(of_the_job), None)


def _new_bar(drawing: _Drawing) -> Bar:
    named = _EPOCH.search(drawing.label)
    return Bar(drawing.total, drawing.is_tqdm, int(named[1]) if named else None)


def _drawings(text: str) -> Iterator[_Drawing]:
    if not _MAY_BE_A_BAR.search(text):
        return
    for whole_line in filter(_MAY_BE_A_BAR.search, re.split(r"[\r\n]", text)):
        line = _COLOUR.sub("", whole_line[:_LONGEST_LINE])
        found = _TQDM.search(line) or _ENDLESS_TQDM.search(line) or _IN_WORDS.search(line)
        if found is None:
            continue
        label = line[: found.start()]
        step = int(found["step"])
        total = int(found["total"] or 0) or None
        if not (_OTHER_WORK.match(label) or _OF_DATA.search(line) or step > (total or step)):
            yield _Drawing(step, total, label, found.re is not _IN_WORDS, _CURSOR_UP in whole_line)
