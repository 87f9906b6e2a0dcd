"""What the job's command lines, and the shell scripts that those name, say about the project's files."""

import fnmatch
import os
import re
import shlex
import shutil
from collections.abc import Iterable
from pathlib import Path

from orchestrate.job.guard.project.snapshot_files import SnapshotFiles

_COMMENT = re.compile(r"(?m)(^|\s)#.*")
_VARIABLE = re.compile(r"\$\{[^}]*\}|\$[\w@*]+")
_WORD = re.compile(r"[^\s=;|&<>()`,:]+")
_SCRIPT = re.compile(r".*\.(sh|bash|zsh|slurm|sbatch|mk)|[^.]*")
# A Python command's arguments, up to where the shell takes over again. Python reads those through its view.
_FOR_PYTHON = re.compile(
    r"(?<![\w.-])(python[\d.]*|torchrun|accelerate|deepspeed)[ \t](?!-\w*[IES])"  # -I, -E and -S turn the view off.
    r"""('[^']*'|"((?!\$\()[^"`])*"|(?!\$\()[^|;&<>`\n])*"""
)
_BEFORE_A_PROGRAM = r"(\w+=\S*|if|then|elif|else|while|until|do|exec|env|time|nohup|[!{])"
_PROGRAM = re.compile(
    rf"(?m)(^|[;&|(`]|\)[ \t]|\s-c\s)(\s*{_BEFORE_A_PROGRAM}(?=\s))*\s*(?P<word>[^\s;&|()<>`=]+)(?![^\s;&|)`])"
)
# Programs that write to a project only where their command line says so. Any other may write anywhere.
_PREDICTABLE = re.compile(
    r"python[\d.]*|torchrun|accelerate|deepspeed|(ba|da|z|k)?sh|\[|test|true|false|echo|printf|cat|head|tail|grep|cut|tr"
    r"|wc|seq|ls|pwd|dirname|basename|realpath|readlink|which|date|sleep|kill|hostname|uname|nproc|mkdir|tee|sed|touch"
    r"|rm|jq|yq|sort|uniq|diff|cmp|stat|id|expr|bc|git|file|ldconfig|lscpu|nvidia-smi|scontrol|wandb-core"
)
_READS_CHANGED_FILES = re.compile(r"\bgit\s.*\b(status|diff|describe|ls-files|add|stash)\b|\bwandb-core\b")
# Words that are followed by the path of a file that the command writes.
_WRITERS = (
    r">>?\s*",
    r"\s(-o|--out[\w-]*)[=\s]\s*",
    r"\b(tee|rm|mv|touch|truncate|patch)\s([^|;&\n<]*\s)?",
    r"\b(sed|perl|yq)\s(.*\s)?(-p?i|--in-?place)\S*\s(.*\s)?",
    r"\b(cp|ln|install|rsync)\s+(-\S+\s+)*[^-\s]\S*\s+",
)


class Commands:
    def __init__(self, files: SnapshotFiles) -> None:
        self._files = files
        self._texts: set[str] = set()
        self._words: set[str] = set()
        self.named: set[str] = set()  # Files that a command may read.
        self.may_write_anywhere = False
        self.runs_git_on_files = False

    def add(self, text: str) -> None:
        text = _FOR_PYTHON.sub(r"\1 ", _COMMENT.sub("", text.replace("\\\n", " ")))
        text = text.replace('"', "").replace("'", "")
        if text in self._texts:
            return
        self._texts.add(text)
        self.may_write_anywhere |= self._is_unpredictable(text)
        self.runs_git_on_files |= bool(_READS_CHANGED_FILES.search(text))
        words = set(_WORD.findall(_VARIABLE.sub("*", text))) - self._words
        self._words |= words
        if "make" in words:
            words.add("Makefile")
        for path in self._named_by(words) - self.named:
            self.named.add(path)
            entry = self._files.by_path[path]
            if _SCRIPT.fullmatch(os.path.basename(path)) and not entry.is_withheld:
                self.add(Path(entry.copy).read_text(errors="replace"))

    def add_arguments(self, words: list[str]) -> None:
        """A command that is about to run needs its script, whether or not its Python will have a view."""
        if len(words) == 1 or (words[0].endswith("sh") and "-c" in words):
            self.add(" ".join(words))
        else:
            self.add(shlex.join(words))
            self.named |= self._named_by([word for word in words if word.endswith(".py")][:1])

    def _is_unpredictable(self, text: str) -> bool:
        """Return whether the text runs a program that we do not know, or writes to a name that is computed."""
        literals = set(re.findall(r"\b(\w+)=(?:\S*/)?[\w.-]+(?![^\s;])", text))
        for target in re.finditer(rf"({'|'.join(_WRITERS)})(\S*/)?(?P<name>[^\s/]*\$[^\s/]*)(?!\S)", text):
            if target["name"].strip("${};") not in literals and not target["name"].endswith((".log", ".out")):
                return True
        compiled = {os.path.basename(path) for path, entry in self._files.by_path.items() if entry.is_withheld}
        for word in (match["word"] for match in _PROGRAM.finditer(text)):
            name = os.path.basename(word)
            is_program = "$" in name or name in compiled or shutil.which(word)
            if is_program and not (_PREDICTABLE.fullmatch(name) or name.endswith(".sh") or "PYTHON" in name):
                return True
        return False

    def _named_by(self, words: Iterable[str]) -> set[str]:
        """A word names files by their name, by a pattern, or by their folder. Python's are named only in full."""
        ends = {re.sub(r"(/\**)+$", "", word).rpartition("/")[2] for word in words} - {"", "."}
        patterns = [end for end in ends if "*" in end and re.search(r"\*.*\.\w+$|^\w{3}", end)]
        matches = re.compile("|".join(map(fnmatch.translate, patterns)) or "$^").match
        found = set()
        for path in self._files.by_path:
            folder, name = path.split("/")[-2:]
            if name in ends or (not name.endswith(".py") and (folder in ends or matches(name))):
                found.add(path)
        return found

    def write(self, path: str) -> bool:
        """Return whether a command plainly writes the file, by its name or through a variable that has that."""
        text = "\n".join(self._texts)
        name = re.escape(os.path.basename(path))
        variables = re.findall(rf"\b(\w+)=(?:\S*/)?{name}(?![\w.])", text)
        target = "|".join([rf"(\S*/)?{name}", *(rf"\$\{{?{variable}" for variable in variables)])
        return bool(re.search(rf"({'|'.join(_WRITERS)})({target})(?![\w.])", text))
