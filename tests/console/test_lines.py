import io
import random
import sys

import pytest

from orchestrate.console import lines
from orchestrate.console.lines import LineSplitter
from orchestrate.console.screen import Screen
from orchestrate.util import words


def split(data, cuts):
    splitter = LineSplitter()
    edges = [0, *sorted(cuts), len(data)]
    return "".join(splitter.feed(data[a:b]) for a, b in zip(edges, edges[1:], strict=False)) + splitter.close()  # noqa: RUF007


@pytest.mark.parametrize(
    ("data", "shown"),
    [
        (b"a\n\nb", "a\n\nb\n"),
        (b"a\r\nb\r\n", "a\nb\n"),
        (b"\r 10%\r 99%\r100%\ndone\n", "100%\ndone\n"),
        (b"caf\xc3\xa9 \xff\n", "café \\xff\n"),
        (b"", ""),
    ],
)
def test_what_is_shown(data, shown):
    assert split(data, []) == split(data, range(len(data))) == shown


@pytest.mark.parametrize("seed", range(50))
def test_where_the_chunks_end_makes_no_difference(seed):
    rng = random.Random(seed)
    data = b"".join(rng.choices([b"\n", b"\r", b"\r\n", b" ", b"word", "é✓".encode(), b"\xff", b"[b]"], k=60))
    whole = split(data, [])
    assert split(data, rng.sample(range(len(data)), rng.randrange(30))) == whole
    assert whole.count("\n") - data.count(b"\n") in (0, 1)
    assert "\r" not in whole


@pytest.mark.parametrize(
    ("then", "shown"),
    [(b"\n9%\n", "9%\n"), (b"\r9%\r\n", ""), (b"", ""), (b" more\n", "9% more\n"), (b"\r10%\n9%\n", "10%\n9%\n")],
)
def test_a_bar_that_was_taken_unfinished_comes_again_only_if_it_has_changed(then, shown):
    splitter = LineSplitter()
    assert (splitter.feed(b"\r9%"), splitter.take_unfinished(), splitter.take_unfinished()) == ("", "9%\n", "")
    assert splitter.feed(then) + splitter.close() == shown


def test_a_line_without_end_is_shown_in_pieces(monkeypatch):
    monkeypatch.setattr(lines, "LONGEST_LINE", 10)
    assert split(b"x" * 24, [6, 12, 18]) == "x" * 12 + "\n" + "x" * 12 + "\n"


def test_plain_text_cannot_steer_a_terminal():
    assert words.plain("a\x1b[2J\nb") == "a\\x1b[2J\\nb"


def test_what_the_locale_lacks_is_escaped(monkeypatch):
    written = io.BytesIO()
    monkeypatch.setattr(sys, "stdout", io.TextIOWrapper(written, "latin-1"))
    Screen().table("é ± ✓ \udcff", "out")
    assert written.getvalue() == "é ± \\u2713 \\udcff\n".encode("latin-1")
