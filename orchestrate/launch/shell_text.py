"""Puts values into shell text so that each stays one word of text, in whatever quotes it stands.

A value that a shell could act on goes into a variable, and the text gets a reference to that. So no value is ever
parsed as code, and a wrong idea of the quotes around it could not change that.
"""

import re
import shlex
from dataclasses import dataclass, field

_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)
_HERE_DOCUMENT = r"(?<!<)<<-?[ \t]*(?P<quote>['\"\\]?)(?P<end>\w+)['\"]?[^\n]*\n.*?(^\t*(?P=end)$|(?P<is_open>\Z))"
_UNQUOTED = re.compile(rf"(?sm)\\.|'[^']*'?|(?<![^\s;])#[^\n]*|{_HERE_DOCUMENT}|.")
_DOUBLE_QUOTED = re.compile(r"(?s)\\.|\$\(|.")


@dataclass
class ShellText:
    text: str = ""
    assignments: list[str] = field(default_factory=list)

    def add_code(self, code: str) -> None:
        self.text += code

    def add_value(self, value: str, as_word: str | None = None) -> None:
        """`as_word` is the shell's own way to write the value, if that is not just the value in quotes."""
        if as_word is None and _PLAIN.fullmatch(value):
            self.text += value
            return
        name = f"_value{len(self.assignments) + 1}"
        self.assignments.append(f"{name}={as_word or shlex.quote(value)}")
        reference = f'${{{name}+"${name}"}}'  # This is one word both within double quotes and without them.
        self.text += f"'{reference}'" if _ends_in_single_quotes(self.text) else reference

    def __str__(self) -> str:
        return "; ".join([*self.assignments, self.text])


def _ends_in_single_quotes(text: str) -> bool:
    """Raise ValueError where the shell would expand no variable at all."""
    opened: list[str] = []  # The double quotes and the parentheses that are open.
    position = 0
    while position < len(text):
        is_quoted = opened[-1:] == ['"']
        token = (_DOUBLE_QUOTED if is_quoted else _UNQUOTED).match(text, position)
        assert token
        position = token.end()
        if token[0] == ('"' if is_quoted else ")"):
            opened = opened[:-1]
        elif token[0] == "$(" or (not is_quoted and token[0] in ('"', "(")):
            opened.append(token[0])
        elif not is_quoted and re.fullmatch(r"'[^']*", token[0]):
            return True
        elif not is_quoted and token["quote"] and token["is_open"] is not None:
            raise ValueError(f"a value with spaces or special characters cannot go into <<'{token['end']}'")
    return False
