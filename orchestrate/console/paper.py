"""`--markdown` and `--latex`: a table for a paper, with sensible digits and the best values in bold."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path

from orchestrate.console import distinctions, report
from orchestrate.console.report import Row
from orchestrate.runs.folder import shown
from orchestrate.runs.records import State
from orchestrate.util.words import plain

_BETTER_IF_LOWER = {"loss", "error", "err", "perplexity", "ppl", "mse", "rmse", "mae", "nll", "wer", "cer", "fid"}
_BETTER_IF_HIGHER = {"acc", "accuracy", "reward", "f1", "auc", "auroc", "bleu", "recall", "iou", "miou", "psnr"}
# Words that say where a metric was measured. Any other word, such as `neg`, may turn its meaning round.
_SPLITS = {"train", "training", "val", "valid", "validation", "dev", "eval", "test", "epoch", "step"}
_DIGITS_OF_DEVIATION = 2
_DIGITS_ALONE = 4
_MOST_DIGITS = 8
_PLAIN_EXPONENTS = range(-4, 7)
_IN_LATEX = {sign: f"\\{sign}" for sign in "&%$#_{}"} | {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "[": "{[}",  # At the start of a row, the line break before it would take this or a star for its argument.
    "*": "{*}",
}


@dataclass(frozen=True)
class Style:
    text: Callable[[str], str]  # Keeps a user's text from being read as markup.
    lay_out: Callable[[list[list[str]], str], str]  # Takes the cells, and an l or an r for each column.
    plus_minus: str
    times_ten_to: str
    bold: str
    arrows: Mapping[str, str]
    minus: str = "-"
    comment: str = ""  # With this sign, the notes follow the table as comments and are no column.


def table(rows: list[Row], style: Style, names: Sequence[str], aims: Mapping[str, str]) -> str:
    """Lay out jobs or groups. `aims` has `min` or `max` for each of the `names` whose best value is to be bold."""
    labels = _labels(rows)
    columns = [list(map(style.text, map(plain, column))) for column in labels]
    if "jobs" in rows[0]:
        columns.append(["n", *(str(row["completed"]) for row in rows)])
    columns += [_column(rows, style, name, aims.get(name)) for name in names]
    alignment = "l" * len(labels) + "r" * (len(columns) - len(labels))
    notes = list(map(_note, rows))
    if any(notes) and not style.comment:
        columns.append(["note", *(style.text(plain(note)) for note in notes)])
        alignment += "l"
    lines = [style.lay_out([list(cells) for cells in zip(*columns, strict=True)], alignment)]
    if style.comment:
        lines += [f"{style.comment} row {number}: {plain(note)}" for number, note in enumerate(notes, 1) if note]
    return "\n".join(lines)


def aim_by_name(name: str) -> str | None:
    """Return whether the usual meaning of a metric's name makes its `min` or its `max` the best, if it has one."""
    words = [word for word in re.split(r"[_/. ]", name.lower()) if word not in _SPLITS]
    if len(words) != 1:
        return None
    if words[0] in _BETTER_IF_LOWER:
        return "min"
    return "max" if words[0] in _BETTER_IF_HIGHER else None


def _labels(rows: list[Row]) -> list[list[str]]:
    """Return the columns that tell the rows apart, each with its heading."""
    found = distinctions.of(rows)
    columns = []
    if report.has_several_runs(rows):
        columns.append(["run", *(shown(Path(row["run"])) for row in rows)])
    if "number" in rows[0]:
        columns.append(["job", *(str(row["number"]) for row in rows)])
    for key in dict.fromkeys(key for own in found for key in own):
        cells = [distinctions.text_in(own[key]) if key in own else "" for own in found]
        if len(set(cells)) > 1:
            columns.append([key, *cells])
    return columns


def _note(row: Row) -> str:
    if "jobs" in row:
        parts = [row["note"]]
    else:
        parts = [None if row["state"] == State.COMPLETED else row["state"]]
    return "; ".join(filter(None, [*parts, *row["warnings"]]))


def _may_win(row: Row, value: object) -> bool:
    """The best value of a job that later diverged is no result that a reader could use."""
    return report.is_finite(value) and row.get("state", State.COMPLETED) == State.COMPLETED and not row["diverged"]


def _column(rows: list[Row], style: Style, name: str, aim: str | None) -> list[str]:
    values = [report.value_of(row, name) for row in rows]
    may_win = list(map(_may_win, rows, values))
    rivals = [value for value, is_rival in zip(values, may_win, strict=True) if is_rival]
    best = (min if aim == "min" else max)(rivals) if aim and rivals else None
    cells = [style.text(plain(name)) + style.arrows.get(aim or "", "")]
    for row, value, is_rival in zip(rows, values, may_win, strict=True):
        if report.is_finite(value):
            cell = _number(style, value, row.get("deviations", {}).get(name))
            cells.append(style.bold % cell if is_rival and value == best else cell)
        else:
            cells.append(style.text(plain(value)) if isinstance(value, str) else "n/a")
    return cells


def _number(style: Style, value: float, deviation: float | None) -> str:
    """The deviation has two digits, and the mean ends at the same place. No digit before the point is rounded off."""
    largest = _exponent(max(abs(value), deviation or 0), _DIGITS_ALONE)
    power = 0 if largest in _PLAIN_EXPONENTS else largest
    if deviation:
        last = max(_exponent(deviation, _DIGITS_OF_DEVIATION) - _DIGITS_OF_DEVIATION, largest - _MOST_DIGITS) + 1
    else:
        last = largest - _DIGITS_ALONE + 1
    numbers = [value] if deviation is None else [value, deviation]
    texts = [f"{Decimal(number).scaleb(-power):.{max(0, power - last)}f}" for number in numbers]
    if not deviation:
        texts = [text.rstrip("0").rstrip(".") if "." in text else text for text in texts]
    text = style.plus_minus.join(texts).replace("-", style.minus)
    if not power:
        return text
    return (text if deviation is None else f"({text})") + style.times_ten_to % power


def _exponent(number: float, digits: int) -> int:
    """Return the place of a number's first digit, once it is rounded to `digits`."""
    return int(f"{number:.{digits - 1}e}".partition("e")[2])


def _markdown_text(text: str) -> str:
    """An underscore within a word is no markup, and the table should be readable as it is."""
    return re.sub(r"[\\`*\[\]<>|&~$]|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", text)


def _markdown_table(cells: list[list[str]], alignment: str) -> str:
    rule = ["---" if side == "l" else "--:" for side in alignment]
    return "\n".join(f"| {' | '.join(row)} |" for row in [cells[0], rule, *cells[1:]])


def _latex_text(text: str) -> str:
    return re.sub(r"-(?=-)", "-{}", "".join(_IN_LATEX.get(sign, sign) for sign in text))


def _latex_table(cells: list[list[str]], alignment: str) -> str:
    header, *body = (" & ".join(row) + r" \\" for row in cells)
    return "\n".join(
        [rf"\begin{{tabular}}{{{alignment}}}", r"\hline", header, r"\hline", *body, r"\hline", r"\end{tabular}"]
    )


MARKDOWN = Style(_markdown_text, _markdown_table, " ± ", "e%d", "**%s**", {"min": " ↓", "max": " ↑"})
LATEX = Style(
    _latex_text,
    _latex_table,
    plus_minus=r" $\pm$ ",
    times_ten_to=r"$\times 10^{%d}$",
    bold=r"\textbf{%s}",
    arrows={"min": r" $\downarrow$", "max": r" $\uparrow$"},
    minus="$-$",
    comment="%",
)
