"""The pages of text that `watch` opens on top of its screen."""

from typing import ClassVar

from rich.text import Text
from textual.app import ComposeResult
from textual.binding import Binding, BindingType
from textual.containers import VerticalScroll
from textual.screen import Screen
from textual.widgets import Static

from orchestrate.console import last_lines, questions
from orchestrate.console.watch import layout
from orchestrate.console.watch.board import Key
from orchestrate.runs.records import State

_PAGE_LINES = 500


class Page(Screen[None]):
    BINDINGS: ClassVar[list[BindingType]] = [Binding("escape,enter,q", "dismiss")]

    def __init__(self, title: str, text: Text, begins_at_end: bool = False) -> None:
        super().__init__()
        self._heading = Static(Text.assemble((title, "bold"), ("   ↑↓ scroll  esc back", "dim")))
        self._body = Static(text)
        self._scroll = VerticalScroll(self._body)
        self._begins_at_end = begins_at_end

    def compose(self) -> ComposeResult:
        yield self._heading
        yield self._scroll

    def fill(self, text: Text) -> None:
        self._body.update(text)
        if self._begins_at_end:
            self._scroll.anchor()


def output(key: Key, label: str | None) -> Text:
    status = key.status
    folder = next((each for each in reversed(status.attempts) if each.has_started()), None)
    if folder is None:
        return Text("it has not started")
    writers = last_lines.writers(status.job, folder, (status.attempt or status.job.size).ranks)
    chosen = [writer for writer in writers if writer.label == label] or writers
    return Text("\n").join(layout.output_lines(last_lines.read(chosen, folder.names(), _PAGE_LINES)))


def stacks(key: Key) -> Text:
    if key.status.state is not State.RUNNING:
        return Text("it is not running")
    (job,) = questions.stacks([key.status.attempts[-1]])
    if job["error"]:
        return Text(f"it {job['error']}")
    ranks = [f"== rank {each['rank']} ({each['host']})\n{each['stack'] or 'no answer'}" for each in job["ranks"]]
    return layout.page("\n\n".join([job["report"], *ranks]))
