"""Lays a picture out as the lines of one screen. These functions are pure, and no user's text is read as markup."""

import itertools
import textwrap
from collections.abc import Callable, Sequence
from typing import NamedTuple

from rich.cells import cell_len
from rich.text import Text

from orchestrate.console import activity
from orchestrate.console.report import Row
from orchestrate.console.screen import without_colours
from orchestrate.console.watch import curves
from orchestrate.console.watch.board import Key, Picture
from orchestrate.runs.records import State
from orchestrate.util.words import duration, numbered, plain, short

KEYS = "↑↓ job  n trouble  m metric  r rank  enter more  s stacks  c cancel  q quit  ?"
_STATE_STYLES = {"completed": "green", "failed": "bold red", "running": "cyan", "stalled": "bold magenta"}
_STATE_STYLES |= {"paused": "bold magenta", "stopped": "yellow", "cancelled": "yellow", "pending": "dim"}
_CURVE_STYLES = ("blue", "green", "yellow", "magenta", "cyan", "red", "bright_black")
_SELECTED_CURVE = "bold"
_SIDE_BY_SIDE = 120  # From this width on, the curves lie beside the output.
_LEAST_CHART = 4
_LEAST_OUTPUT = 3
_LEAST_NOTE = 12
_ROOM_FOR_NOTES = 18
_IMPORTANCE_OF_NOTES = 2
_BAR = 10
_GAP = 2


def table_rows(jobs: int, height: int) -> int:
    """Return how many jobs the table shows at once."""
    return max(1, min(jobs, (height - 3) // 3))


def screen(picture: Picture, width: int, height: int) -> list[Text]:
    lines = [_headline(picture.headline, width), *(_text(note, "yellow") for note in picture.notes[:2])]
    lines += _table(picture, width)
    selected = picture.focus.selected
    if selected in picture.rows:
        lines += _panels(picture, selected, width, height - 1 - len(lines))
    lines = lines[: height - 1] + [Text()] * (height - 1 - len(lines))
    return [*lines, Text(KEYS, "dim")]


def question(text: str, width: int) -> Text:
    answers = " y: yes, any other key: no"
    return Text(plain(text)[: max(0, width - len(answers))] + answers, "bold reverse")


def _text(text: str, style: str = "") -> Text:
    return Text(plain(without_colours(text).expandtabs()), style)


def _fitted(text: Text, width: int) -> Text:
    text = text.copy()
    text.truncate(width, overflow="ellipsis", pad=True)
    return text


def _headline(text: str, width: int) -> Text:
    """The counts at its end matter more than the start of a long path."""
    text = plain(text)
    return Text(text if len(text) <= width else "…" + text[1 - width :], "bold")


# The table


class _Column(NamedTuple):
    heading: str
    cell_of: Callable[[Row], str]
    importance: int  # On a narrow screen, the columns with the lowest numbers stay.
    widest: int = 20


def _columns(picture: Picture, width: int) -> list[_Column]:
    has_several_runs = bool(picture.keys) and picture.keys[0].run is not picture.keys[-1].run
    names = sorted(picture.metrics, key=lambda name: name != picture.metric)
    return [
        _Column("run", lambda row: row["name"] if has_several_runs else "", 0, max(10, width // 8)),
        _Column("job", lambda row: str(row["number"]), 0),
        _Column("overrides", lambda row: row["label"], 2, width // 4),
        _Column("state", activity.state, 0),
        _Column("step", activity.steps, 1),
        _Column("progress", _bar, 7),
        _Column("rate", activity.rate, 4),
        _Column("left", activity.time_left, 1),
        _Column("time", lambda row: duration(row["seconds"]), 6),
        _Column("host", activity.hosts, 8),
        *(_metric_column(name, 2 * index + 1) for index, name in enumerate(names)),
        _Column("result", lambda row: short(row["result"], 20), 7),
    ]


def _metric_column(name: str, importance: int) -> _Column:
    def cell_of(row: Row) -> str:
        if name not in row["metrics"]:
            return ""
        return "not finite" if row["metrics"][name] is None else short(row["metrics"][name], 12)

    return _Column(name, cell_of, importance)


def _bar(row: Row) -> str:
    found = row["progress"]
    if not (found and found["total"] and found["step"] is not None):
        return ""
    filled: int = _BAR * min(found["step"], found["total"]) // found["total"]
    return ("━" * filled).ljust(_BAR, "·")


def _table(picture: Picture, width: int) -> list[Text]:
    rows = list(picture.rows.values())
    columns = _columns(picture, width)
    cells = {column: [plain(column.cell_of(row)) for row in rows] for column in columns}
    widths = {}
    room = width - 2
    has_notes = any(map(_note, rows))
    for column in sorted(columns, key=lambda column: column.importance):
        needed = min(column.widest, max(map(cell_len, [plain(column.heading), *cells[column]])))
        for_notes = _ROOM_FOR_NOTES if column.importance > _IMPORTANCE_OF_NOTES and has_notes else 0
        if any(cells[column]) and needed + for_notes <= room:
            widths[column] = needed
            room -= needed + _GAP
    kept = [column for column in columns if column in widths]
    headings = [_fitted(_text(column.heading), widths[column]) for column in kept]
    lines = [Text.assemble("  ", Text(" " * _GAP).join(headings), style="bold")] if rows else []
    styles = _curve_styles(picture)
    for index, (key, row) in enumerate(picture.rows.items()):
        line = Text("> " if key == picture.focus.selected else "  ")
        note = _text(_note(row), "italic")
        own = list(kept)
        while own and not cells[own[-1]][index] and note.cell_len > room:  # The note takes the empty cells' place.
            own.pop()
        for column in own:
            cell = cells[column][index]
            style = {"state": _STATE_STYLES.get(cell, ""), "job": styles.get(key, "")}.get(column.heading, "")
            line += _fitted(Text.assemble((cell, style)), widths[column]) + " " * _GAP
        if width - line.cell_len >= _LEAST_NOTE:
            line += note
        line.rstrip()
        lines.append(_fitted(line, width))
    return lines


def _note(row: Row) -> str:
    if row["paused"]:
        return f"{numbered('rank', row['paused'])}: `attach`"
    if row["stall"]:
        blamed = f": {numbered('rank', row['stall']['ranks'])}" if row["stall"]["ranks"] else ""
        return f"for {duration(row['stall']['seconds'])}{blamed}"
    if row["failure"]:
        return str(row["failure"]["message"].rpartition(") raised ")[2])
    return str(row["note"] or next(iter(row["warnings"]), ""))


def _curve_styles(picture: Picture) -> dict[Key, str]:
    styles = dict(zip(picture.curves, _CURVE_STYLES, strict=False))
    if picture.focus.selected in styles:
        styles[picture.focus.selected] = _SELECTED_CURVE
    return styles


# Below the table


def account(row: Row) -> list[tuple[str, str]]:
    """Return all that there is to say of a job, as lines with their styles. The most urgent come first."""
    lines = []
    if row["stall"]:
        lines.append((activity.stall_headline(row), "bold magenta"))
        lines += [(line, "") for line in row["stall"]["message"].split("\n")]
    if row["failure"]:
        lines.append((row["failure"]["message"], "bold red"))
    if row["note"]:
        lines.append((row["note"], "bold magenta" if row["paused"] else ""))
    lines += [(line, "") for line in activity.service_lines(row)]
    lines += [(f"warning: {warning}", "yellow") for warning in row["warnings"]]
    return lines + [(line, "") for line in (row["detail"] or "").splitlines()]


def details(row: Row) -> Text:
    """Return a page with the job's whole account, and what its row has no room for."""
    facts = {"overrides": " ".join(row["overrides"]), "folder": row["dir"], "logs": row["logs"]}
    facts |= {"hosts": ", ".join(row["hosts"]), "Slurm job": row["slurm_id"], "attempts": str(row["attempts"])}
    facts |= {"result": short(row["result"], 1000)}
    lines = [*account(row), *((f"{name}: {value}", "dim") for name, value in facts.items() if value)]
    lines += [(f"{name}: {short(value, 100) or 'not finite'}", "") for name, value in row["metrics"].items()]
    return Text("\n").join(itertools.starmap(_text, lines))


def page(text: str) -> Text:
    return Text("\n").join(map(_text, text.split("\n")))


def output_lines(output: Sequence[tuple[str, str]]) -> list[Text]:
    return [Text.assemble(_text(f"[{label}] ", "dim"), _text(line)) for label, line in output]


def _panels(picture: Picture, selected: Key, width: int, height: int) -> list[Text]:
    row = picture.rows[selected]
    is_wide = width >= _SIDE_BY_SIDE
    charts_room = _LEAST_CHART + 1 if picture.curves else 0
    least_below = max(charts_room, _LEAST_OUTPUT + 1) if is_wide else charts_room + _LEAST_OUTPUT + 1
    lines = [_rule(_title(row), width), *_account_within(row, width, max(2, height - 1 - least_below))]
    left = height - len(lines)
    if not picture.curves or left < least_below:
        return lines + _output(picture, width, left)
    if is_wide:
        chart = _chart(picture, width // 2 - _GAP, left)
        output = _output(picture, width - width // 2, left)
        pairs = itertools.zip_longest(chart, output, fillvalue=Text())
        return lines + [Text.assemble(_fitted(first, width // 2), second) for first, second in pairs]
    chart_height = max(_LEAST_CHART + 1, left * 11 // 20)
    return lines + _chart(picture, width, chart_height) + _output(picture, width, left - chart_height)


def _title(row: Row) -> str:
    words = [f"job {row['number']} {activity.state(row)}"]
    if row["hosts"]:
        words.append(f"on {activity.hosts(row)}")
    if row["state"] == State.RUNNING:
        words.append(f"for {duration(row['seconds'])}")
    if activity.rate(row):
        words.append(f"at {activity.rate(row)}")
    return " ".join(words) + (f", attempt {row['attempts']}" if row["attempts"] > 1 else "")


def _rule(title: str, width: int) -> Text:
    line = Text.assemble(("── ", "dim"), _text(title, "bold"), " ")
    line.append("─" * max(0, width - line.cell_len), "dim")
    return line


def _account_within(row: Row, width: int, height: int) -> list[Text]:
    """Of a traceback that has no room, the end is kept, where the line and the fix are."""
    wrapped = [
        Text(part, style)
        for text, style in account(row)
        for part in textwrap.wrap(_text(text[: width * height]).plain, max(10, width), subsequent_indent="  ")
    ]
    if len(wrapped) <= height:
        return wrapped
    head = min(2, height - 1) if row["detail"] else height - 1
    tail = height - 1 - head
    gap = Text(f"  … {len(wrapped) - head - tail} more lines: enter", "dim")
    return [*wrapped[:head], gap, *wrapped[len(wrapped) - tail :]]


def _chart(picture: Picture, width: int, height: int) -> list[Text]:
    styles = _curve_styles(picture)
    title = Text.assemble(("── ", "dim"), _text(str(picture.metric), "bold"), " of jobs")
    for key, style in styles.items():
        title.append(f" {key.number}", style)
    title.append(" " + "─" * max(0, width - title.cell_len - 1), "dim")
    in_order = sorted(styles, key=lambda key: key == picture.focus.selected)
    return [title, *curves.draw([(styles[key], picture.curves[key]) for key in in_order], width, height - 1)]


def _output(picture: Picture, width: int, height: int) -> list[Text]:
    if height < 2 or not picture.writers:
        return []
    whose = f" of {picture.focus.writer}" if picture.focus.writer in picture.writers else ""
    lines = output_lines(picture.output[1 - height :])
    return [_rule(f"output{whose}", width), *(_fitted(line, width) for line in lines)]
