"""The screen of `watch`, and its keys. Only a cancel that the user has confirmed changes a run."""

import asyncio
import signal
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import ClassVar, NamedTuple, TypeVar

from rich.text import Text
from textual import events
from textual.app import App, ComposeResult
from textual.binding import Binding, BindingType
from textual.geometry import Region
from textual.message import Message
from textual.screen import Screen
from textual.strip import Strip
from textual.widget import Widget

from orchestrate.backends import control
from orchestrate.console import activity
from orchestrate.console.watch import layout, pages
from orchestrate.console.watch.board import Board, Focus, Key, Picture
from orchestrate.console.watch.pages import Page
from orchestrate.runs.records import State
from orchestrate.util.errors import Refused

T = TypeVar("T")
_TROUBLES = (State.FAILED.value, State.UNKNOWN.value, activity.STALLED, activity.PAUSED)
_TERMINATED = 128 + signal.SIGTERM
_HELP = """\
up, down, k, j        select a job; also page up, page down, home and end
n                     the next job that has failed or stalled
m, M                  the next or the previous metric
r, R                  the output of the next or the previous rank or service
enter                 all about the job: its failure, stall, findings, metrics
o                     more of its output
s                     what each of its ranks is doing, with their stacks
c, C                  cancel the job, or its whole run. Both ask first
q, ctrl+c             quit. The jobs keep running"""


class _Lines(Widget):
    """Shows lines as they are, and draws only those that have changed."""

    def __init__(self) -> None:
        super().__init__()
        self._lines: Sequence[Text] = ()

    def show(self, lines: Sequence[Text]) -> None:
        before = self._lines
        self._lines = lines
        for y, line in enumerate(lines):
            if y >= len(before) or (line, line.style) != (before[y], before[y].style):
                self.refresh(Region(0, y, self.size.width, 1))

    def render_line(self, y: int) -> Strip:
        line = Text.assemble(self._lines[y]) if y < len(self._lines) else Text()
        return Strip(line.render(self.app.console)).apply_style(self.rich_style).adjust_cell_length(self.size.width)


class _News(Message):
    def __init__(self, picture: Picture) -> None:
        super().__init__()
        self.picture = picture


class _Question(NamedTuple):
    text: str
    if_yes: Callable[[], None]


class _Jobs(Screen[None]):
    def __init__(self, board: Board, metric: str | None) -> None:
        super().__init__()
        self._board = board
        self._picture = Picture()
        self._wanted = Focus(metric=metric)
        self._lines = _Lines()
        self._question: _Question | None = None
        self._actions: dict[tuple[str, ...], Callable[[], object]] = {
            ("down", "j"): lambda: self._move(1),
            ("up", "k"): lambda: self._move(-1),
            ("pagedown", "space"): lambda: self._move(self._wanted.rows),
            ("pageup",): lambda: self._move(-self._wanted.rows),
            ("home", "g"): lambda: self._select(0),
            ("end", "G"): lambda: self._select(len(self._picture.keys)),
            ("n",): self._next_trouble,
            ("m",): lambda: self._next_metric(1),
            ("M",): lambda: self._next_metric(-1),
            ("r",): lambda: self._next_writer(1),
            ("R",): lambda: self._next_writer(-1),
            ("enter",): self._show_details,
            ("o",): self._show_output,
            ("s",): lambda: self._open_page("the stacks of job {}", pages.stacks),
            ("c",): lambda: self._ask_to_cancel(is_whole_run=False),
            ("C",): lambda: self._ask_to_cancel(is_whole_run=True),
            ("question_mark", "h"): lambda: self.app.push_screen(Page("keys", Text(_HELP))),
            ("q",): lambda: self.app.exit(),
        }

    def compose(self) -> ComposeResult:
        yield self._lines

    def on_mount(self) -> None:
        self._in_thread(lambda: self._board.serve(lambda picture: self.post_message(_News(picture))))

    def on_resize(self) -> None:
        self._select(self._index())
        self._draw()

    def on_key(self, event: events.Key) -> None:
        """Textual's bindings act a moment later, so an answer that is typed at once would come before its question."""
        event.stop()
        question = self._question
        self._question = None
        if question is None:
            for keys, action in self._actions.items():
                if event.key in keys:
                    action()
        elif event.key in ("y", "Y"):
            self._in_thread(question.if_yes, must_finish=True)
        self._draw()

    def on__news(self, news: _News) -> None:
        self._picture = news.picture
        self._select(self._index())
        self._draw()

    def _draw(self) -> None:
        lines = layout.screen(self._picture, *self.app.size)
        if self._question:
            lines[-1] = layout.question(self._question.text, self.app.size.width)
        self._lines.show(lines)

    def _in_thread(self, work: Callable[[], object], must_finish: bool = False) -> None:
        """Textual's own workers would make leaving wait for a file system or a job that does not answer."""

        def fail(error: Exception) -> None:
            raise error

        def run() -> None:
            try:
                work()
            except Exception as error:
                self.call_later(fail, error)  # Textual then restores the terminal, and prints the traceback.

        threading.Thread(target=run, daemon=not must_finish).start()

    # Selecting

    def _index(self) -> int:
        """At first, a table that is too long for the screen begins at a job that runs."""
        picture = self._picture
        if self._wanted.selected in picture.keys:
            return picture.keys.index(self._wanted.selected)
        running = [index for index, state in enumerate(picture.states) if state in (State.RUNNING, activity.STALLED)]
        return running[0] if running and running[0] >= self._wanted.rows else 0

    def _select(self, index: int) -> None:
        keys = self._picture.keys
        height = self.app.size.height
        rows = layout.table_rows(len(keys), height)
        if not keys:
            self._want(rows=layout.table_rows(height, height), lines=height)
            return
        index = max(0, min(index, len(keys) - 1))
        top = self._wanted.top if self._wanted.selected else index
        top = min(max(top, index - rows + 1), index, len(keys) - rows)
        self._want(selected=keys[index], top=top, rows=rows, lines=height)

    def _want(self, **changes: object) -> None:
        wanted = replace(self._wanted, **changes)  # type: ignore[arg-type]
        if wanted != self._wanted:
            self._wanted = wanted
            self._board.look_at(wanted)

    def _move(self, rows: int) -> None:
        self._select(self._index() + rows)

    def _next_trouble(self) -> None:
        troubled = [index for index, state in enumerate(self._picture.states) if state in _TROUBLES]
        current = self._index()
        if troubled:
            self._select(next((index for index in troubled if index > current), troubled[0]))
        else:
            self._tell("no job has failed or stalled")

    def _next_metric(self, by: int) -> None:
        if self._picture.metrics:
            self._want(metric=_neighbour(self._picture.metrics, self._wanted.metric or self._picture.metric, by))

    def _next_writer(self, by: int) -> None:
        self._want(writer=_neighbour([None, *self._picture.writers], self._wanted.writer, by))

    # Pages

    def _show_details(self) -> None:
        self._open_page("job {}", lambda key: layout.details(key.run.row(key.number)))

    def _show_output(self) -> None:
        writer = self._wanted.writer
        self._open_page("the output of job {}", lambda key: pages.output(key, writer), begins_at_end=True)

    def _open_page(self, title: str, read: Callable[[Key], Text], begins_at_end: bool = False) -> None:
        key = self._wanted.selected
        if key is None:
            return
        page = Page(title.format(key.number), Text("…"), begins_at_end)
        self.app.push_screen(page)

        def fill() -> None:
            try:
                text = read(key)
            except (Refused, OSError) as problem:
                text = layout.page(str(problem))
            self.call_later(page.fill, text)

        self._in_thread(fill)

    # Cancelling

    def _ask_to_cancel(self, is_whole_run: bool) -> None:
        key = self._wanted.selected
        if key is None:
            return
        if not is_whole_run and key.status.verdict:
            self._tell(f"job {key.number} has ended")
            return
        what = f"all jobs of {key.run.name}" if is_whole_run else f"job {key.number} of {key.run.name}"

        def cancel() -> None:
            try:
                control.cancel_jobs(key.run.run, None if is_whole_run else [key.number])
                self._tell(f"cancelled {what}")
            except (Refused, OSError) as problem:
                self._tell(str(problem))

        self._question = _Question(f"Cancel {what}?", cancel)

    def _tell(self, text: str) -> None:
        self.notify(layout.page(text).plain, markup=False, timeout=3)


def _neighbour(choices: Sequence[T], current: object, by: int) -> T:
    index = choices.index(current) if current in choices else -1
    return choices[(index + by) % len(choices)]


class Watch(App[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("ctrl+c", "quit", priority=True)]
    ENABLE_COMMAND_PALETTE = False

    def __init__(self, board: Board, metric: str | None) -> None:
        super().__init__(ansi_color=True)  # The terminal keeps its own colours.
        self.theme = "ansi-dark"
        self.animation_level = "none"
        self._jobs = _Jobs(board, metric)

    def on_mount(self) -> None:
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, lambda: self.exit(return_code=_TERMINATED))

    def get_default_screen(self) -> Screen[None]:
        return self._jobs
