"""Experiment files: one Hydra override a line, `#` comments."""

import re
import unicodedata
from dataclasses import dataclass
from pathlib import Path

from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import HydraException

from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

MAX_BYTES = 1 << 20
_BEFORE_COMMENT = re.compile(r"""(?:'(?:\\.|[^'\\])*'|"(?:\\.|[^"\\])*"|[^#]|(?<=\S)#)*""")
_SECOND_OVERRIDE = re.compile(r"\s+([+~]*[A-Za-z_][\w./@-]*=|~[A-Za-z_])")
_FLAG = (
    r"(-[npc]|-c[npd]|--(nodes|name|on|in|app|script|module|exec|into|repeat|from|after|each|search|config-\w+))"
    r"(=|\s+)\S+|-n\d+|-[lgm]|--(multirun|detach|dry-run|debug)|--\s.*"
)
_OUR_FLAGS = re.compile(rf"""(?P<override>[^\s=]+\s*=\s*[^\s'"]+\s+)?(?P<flags>({_FLAG})(\s+({_FLAG})){{0,8}})""")
_FLAG_AFTER_NUMBERS = re.compile(r"(?P<override>[^\s=]+\s*=\s*(-?\.?\d[\d.,e+-]*|true|false)\s+)(?P<flags>--?[a-z].*)")
_KEYS_OF_FLAGS = {"-n": "tasks_per_node", "--nodes": "nodes", "-p": "partition"}
_FLAG_FOR_A_KEY = re.compile(r"(?<!\S)(-n|--nodes|-p)[ =]?\s*(\S+)")
_COMMANDS = ("hydra.launcher.notify", "hydra.launcher.wrapper", "hydra.launcher.python")
_QUOTED_OR_NESTED = re.compile(r"""^[\[{]|^\w+\(|['"]""")


@dataclass(frozen=True)
class Line:
    override: str
    origin: str  # FILE:LINE.


def read(path: Path) -> list[Line]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(MAX_BYTES + 1)
    except UnicodeDecodeError:
        raise Refused(f"{path} is not UTF-8 text. Save it as UTF-8.") from None
    except OSError as error:
        nearest = did_you_mean(str(path), map(str, path.parent.glob("*.txt")))
        raise Refused(f"cannot read the experiment file {path} ({error.strerror}).{nearest}") from None
    if len(text) > MAX_BYTES:
        raise Refused(f"{path} is over 1 MB, the limit for an experiment file. Is it the right file?")
    return parse(text, str(path))


def parse(text: str, name: str) -> list[Line]:
    lines = []
    for number, line in enumerate(text.split("\n"), 1):
        match = _BEFORE_COMMENT.match(line)
        origin = f"{name}:{number}"
        assert match
        code = re.sub(r"(^|\s)\\$", "", match[0].strip()).strip()  # A line from a shell script ends with a backslash.
        if code.endswith("=") and re.match(r"#\S", line[match.end() :]):
            raise Refused(f"{origin}: a # after a space begins a comment. Leave out the space, or quote the value.")
        if code:
            _refuse_flags(code, origin)
            lines.append(Line(checked(re.sub(r"\s*=\s*", "=", code, count=1), f"{origin}: "), origin))
    return lines


def _refuse_flags(code: str, origin: str) -> None:
    """A line from a shell script may end in flags, which Hydra would take for a part of a text."""
    found = _OUR_FLAGS.fullmatch(code) or _FLAG_AFTER_NUMBERS.fullmatch(code)
    if found is None or key_of(code) in _COMMANDS or key_of(code).endswith(".command"):
        return
    flags = found["flags"]
    keys = [f"hydra.launcher.{_KEYS_OF_FLAGS[flag]}={value}" for flag, value in _FLAG_FOR_A_KEY.findall(flags)]
    instead = f", or {' and '.join(keys)} on a line of its own" if keys else ""
    as_text = " If it is meant as text, put the whole value in quotes." if found["override"] else ""
    raise Refused(f"{origin}: {flags[:100]!r} is not an override. Give it on the command line{instead}.{as_text}")


def checked(override: str, origin: str = "") -> str:
    """Return the override, with quotes added where Hydra's grammar needs them for `=`, `#` or `$(...)` in text."""
    key, _, value = override.partition("=")
    is_bare = not _QUOTED_OR_NESTED.search(value)
    if is_bare and (second := _SECOND_OVERRIDE.search(value)):
        raise Refused(
            f"{origin}{override[:200]!r} looks like two overrides. Give {value[second.start(1) :][:100]!r} by itself, "
            "or put the whole value in quotes."
        )
    try:
        OverridesParser.create().parse_overrides([override])
    except HydraException as error:
        if strange := next((character for character in override if not character.isascii()), None):
            problem = f"it has {strange!r} (U+{ord(strange):04X}, {unicodedata.name(strange, 'unnamed').lower()})"
            fix = "Use plain ASCII for quotes, signs and spaces, and put other such text in straight quotes."
        else:
            problem = str(error).splitlines()[0][:200]
            fix = "Write key=value, and put a value with special characters in quotes."
        is_pasted = strange and unicodedata.category(strange)[0] != "L"
        if is_bare and not is_pasted and "," not in value and re.search(r"[=#]|\$\(", value):
            return checked(f"{key}='{value}'", origin)
        raise Refused(f"{origin}cannot read the override {override[:200]!r}: {problem}. {fix}") from None
    return override


def merge(lines: list[Line], typed: list[str]) -> tuple[list[str], dict[str, str]]:
    """Return the overrides, of which the command line's win, and the origin of each key that the file still sets."""
    typed_keys = {key_of(override) for override in typed}
    kept = [line for line in lines if key_of(line.override) not in typed_keys]
    added = {key_of(line.override): line.override for line in lines if line.override.startswith("+")}
    merged = []
    for override in typed:
        if (replaced := added.get(key_of(override))) and not override.startswith("+"):
            if override.startswith("~"):  # The override removes what the file would have added.
                continue
            override = replaced[: replaced.index(key_of(replaced))] + override
        merged.append(override)
    return [*(line.override for line in kept), *merged], {key_of(line.override): line.origin for line in kept}


def on_top(below: list[Line], above: list[Line]) -> list[Line]:
    """Return both lists as one, in which the upper wins."""
    overrides, origins = merge(below, [line.override for line in above])
    origins |= {key_of(line.override): line.origin for line in above}
    return [Line(override, origins[key_of(override)]) for override in overrides]
