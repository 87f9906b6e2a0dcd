"""Which libraries are imported in advance, and what an opening may do before it imports them.

An opening may compute, read, and change what `steps.State` holds. So it cannot change what a library's import does,
unless we see that, and it can be run twice. Whatever is not listed here ends it.
"""

import ast
import dis
import functools
import io
import os
import re
import stat
import sys
from collections import defaultdict
from enum import Enum, auto
from pathlib import Path
from types import CodeType, FrameType, ModuleType
from typing import Any

from orchestrate.util import stacks

BASE = frozenset({"torch", "numpy"})
# Another package may well keep the time, its arguments or a file's content as it is imported, so each rank imports it.
LIBRARIES = BASE | {
    *("torchvision", "torchaudio", "torchdata", "torchmetrics", "timm", "einops", "safetensors"),
    *("lightning", "lightning_fabric", "lightning_utilities", "pytorch_lightning"),
    *("transformers", "accelerate", "datasets", "diffusers", "huggingface_hub", "peft", "tokenizers", "trl"),
    *("scipy", "pandas", "pyarrow", "sklearn", "matplotlib", "PIL"),
    *("wandb", "tensorboard", "tqdm", "rich", "requests", "packaging", "typing_extensions"),
}
# We use these ourselves, so they are known to suit a fork, and need no step.
DEPENDENCIES = frozenset({"hydra", "omegaconf", "yaml", "antlr4", "psutil", "cloudpickle"})
_FINDERS = ("__editable__", "editables", "_distutils_hack", "_virtualenv")  # Installers put them on `sys.meta_path`.

# Python functions, as `module:function`.
_FUNCTIONS = re.compile(
    r"(abc|argparse|collections(\.abc)?|contextlib|copy|dataclasses|enum|fnmatch|functools|glob|json|re|string"
    r"|textwrap|types|typing|typing_extensions|weakref|_weakrefset|codecs|encodings\.\w+|inspect|platform|uuid|shlex"
    r"|posixpath|genericpath|datetime|_strptime|pathlib(\._\w+)?|packaging\.\w+|omegaconf(\.\w+)*|yaml"
    r"|importlib(\.util|\.machinery|\.metadata|\._bootstrap(_external)?)?|_frozen_importlib(_external)?|hydra\.core\.(config_store|singleton)"
    r"|(py)?rootutils(\.\w+)?|dotenv(\.\w+)?|orchestrate\.job\.(view\.\w+|warm\.(opening|scout))):[\w<>]+"
    r"|tempfile:gettempdir|getpass:getuser|os:(getenv|walk|makedirs|fsdecode|fsencode|__\w+item__|__iter__|__len__|setdefault|copy)"
    r"|(_py_)?warnings:(filterwarnings|simplefilter|resetwarnings|__init__|__enter__|__exit__)"
    r"|logging:(getLogger|__init__)|threading:RLock|[\w.]+:get_logger|socket:gethostname|shutil:which"
    r"|multiprocessing\.context:cpu_count|hydra\.main:(main|main_decorator)|orchestrate\.launch\.hydra\.\w+:main"
    r"|torch\.(autograd\.grad_mode|utils\._contextlib):(__new__|__call__)|torch\.autograd\.grad_mode:__init__"
    # Python calls these as a class is defined, a type is written, or a lazy module is asked for a name.
    r"|[\w.]+:(<module>|__init_subclass__|__class_getitem__|__set_name__|__prepare__|__getattr__|__instancecheck__)"
)
# Functions of C, as `module:function`, and methods, as `module.class:method`.
_C_FUNCTIONS = re.compile(
    r"builtins(\.\w+)?:(?!(print|input|setattr|delattr|exec|eval|breakpoint|send|throw)$)\w+"
    r"|(math|_operator|itertools|_functools|_struct|_hashlib|_abc|collections|re|datetime)(\.\w+)?:\w+"
    r"|time:(?!sleep|tzset)\w+|sys:(_getframe|exc_info|intern|get\w+|setrecursionlimit)|_socket:gethostname|_thread:allocate_lock|faulthandler:enable"
    r"|posix:(get\w+|l?stat|access|listdir|scandir|readlink|fspath|chdir|uname|cpu_count|sched_getaffinity|urandom)"
    r"|numpy:(array|asarray|zeros|arange)|_?io:open|_io\.\w+:(read\w*|close|fileno|isatty|__enter__|__exit__)"
)
# These make no difference to torch or numpy, but may to others: Lightning adds a handler only if there is none yet.
_BEFORE_TORCH = {
    ("logging", "basicConfig"),
    ("matplotlib", "use"),
    ("matplotlib.pyplot", "switch_backend"),
    ("site", "addsitedir"),
}
_OWN_TO_CHANGE = {
    "os.environ",
    "environ",
    "sys.path",
    "sys.argv",
    "sys.stdout",
    "sys.stderr",
    "sys.dont_write_bytecode",
}
_STORES = {dis.opmap[name] for name in ("STORE_ATTR", "DELETE_ATTR", "STORE_SUBSCR", "DELETE_SUBSCR")}

_WRITING = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_EFFECTS = {
    **dict.fromkeys(("os.remove", "os.rmdir", "os.rename", "os.link", "os.symlink"), "changes a file"),
    **dict.fromkeys(("os.chmod", "os.chown", "os.utime", "os.truncate", "sqlite3.connect"), "changes a file"),
    **dict.fromkeys(("os.system", "os.exec", "os.fork", "os.forkpty"), "starts a process"),
    **dict.fromkeys(("os.kill", "os.killpg"), "sends a signal"),
    **dict.fromkeys(("socket.connect", "socket.sendto", "socket.getaddrinfo"), "uses the network"),
    **dict.fromkeys(("_thread.start_new_thread", "_thread.start_joinable_thread"), "starts a thread"),
    "resource.setrlimit": "changes a limit of its process",
}
_STARTS = {"subprocess.Popen", "os.posix_spawn"}
EVENTS = frozenset({"open", "os.mkdir", *_STARTS, *_EFFECTS})  # The audit events that `effect` knows.
# Packages run these commands as they are imported, to learn about the machine.
_QUESTIONS = re.compile(r"(\S*/)?(ldconfig -p|uname( -\w)?|lscpu|git (--)?version|file -b .*)")


class Code(Enum):
    """Whose a module is."""

    USERS = auto()
    INSTALLED = auto()
    LIBRARY = auto()
    TRUSTED = auto()  # Python's, Hydra's or ours.


def owner(frame: FrameType) -> Code:
    return _owner(frame.f_code.co_filename, module_of(frame))


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


@functools.cache
def _owner(file: str, module: str) -> Code:
    package = module.partition(".")[0]
    if package == "hydra_plugins":
        return Code.TRUSTED
    if stacks.is_users(file):
        return Code.USERS
    if not stacks.is_installed(file) or package in DEPENDENCIES or package.startswith(_FINDERS):
        return Code.TRUSTED
    return Code.LIBRARY if package in LIBRARIES else Code.INSTALLED


def may_call(callee: FrameType) -> bool:
    code = callee.f_code
    if code.co_filename.startswith("<") and not code.co_filename.startswith("<frozen"):
        return True  # A method that `dataclass` or `namedtuple` has generated.
    is_metaclass = code.co_name in ("__new__", "__init__") and code.co_varnames[:1] in (("cls",), ("mcs",))
    return is_metaclass or bool(_FUNCTIONS.fullmatch(f"{module_of(callee)}:{code.co_name}"))


def may_call_before_torch(callee: FrameType) -> bool:
    function = module_of(callee), callee.f_code.co_name
    if function == ("logging", "setLevel"):  # torch sets the levels of its own loggers as it is imported.
        return not str(callee.f_locals["self"].name).startswith(("torch", "c10d"))
    return function in _BEFORE_TORCH


def has_plain_streams() -> bool:
    """A library's loggers keep the stream that they find, so another must write each line to the same place."""
    streams = [(sys.stdout, sys.__stdout__, 1), (sys.stderr, sys.__stderr__, 2)]
    return all(
        now is first or (type(now) is io.TextIOWrapper and now.line_buffering and now.fileno() == fd)
        for now, first, fd in streams
    )


def may_call_c(function: Any) -> bool:
    holder = function.__self__
    if holder is None or isinstance(holder, ModuleType):
        return bool(_C_FUNCTIONS.fullmatch(f"{function.__module__}:{function.__name__}"))
    if any(holder is each for each in (sys.modules, sys.meta_path, sys.path_hooks)):
        return function.__name__ in ("get", "keys", "items", "values", "copy")
    kinds = (holder if isinstance(holder, type) else type(holder)).__mro__
    kind = next((each for each in reversed(kinds) if function.__name__ in vars(each)), type)
    return bool(_C_FUNCTIONS.fullmatch(f"{kind.__module__}.{kind.__name__}:{function.__name__}"))


def may_store(code: CodeType) -> bool:
    """Return whether the code assigns to any attribute or item. Only then need `patched_by` see its lines."""
    return not _STORES.isdisjoint(code.co_code[::2])


def patched_by(frame: FrameType) -> str | None:
    """Return what the line that is about to run assigns to, if that may belong to another's module."""
    targets, imported = _assignments(frame.f_code.co_filename)
    for path in targets.get(frame.f_lineno, ()):
        name = re.split(r"\W", path)[0]
        root = frame.f_locals.get(name, frame.f_globals.get(name))
        if path not in _OWN_TO_CHANGE and _is_foreign(root, was_imported=name in imported):
            return path
    return None


@functools.cache
def _assignments(file: str) -> tuple[dict[int, list[str]], set[str]]:
    """Return, for each line, the attributes and containers that it assigns to; and the names that imports bind."""
    targets = defaultdict(list)
    imported = set()
    source = Path(file).read_bytes() if os.path.isfile(file) else b""  # The module may come from an archive.
    for node in ast.walk(stacks.parse(source)):
        if isinstance(node, ast.Attribute) and not isinstance(node.ctx, ast.Load):
            targets[node.lineno].append(ast.unparse(node))
        elif isinstance(node, ast.Subscript) and not isinstance(node.ctx, ast.Load):
            targets[node.lineno].append(ast.unparse(node.value))
        elif isinstance(node, ast.alias):
            imported.add(node.asname or node.name.partition(".")[0])
    return targets, imported


def _is_foreign(root: Any, was_imported: bool) -> bool:
    """`root` is None if an import on the same line has yet to bind it."""
    if issubclass(type(root), ModuleType):
        module = root
    elif issubclass(type(root), type):
        module = sys.modules.get(root.__module__)
    elif was_imported:
        module = sys.modules.get(type(root).__module__)
    else:
        return False
    namespace = vars(module) if module else {}
    return namespace.get("__name__") != "__main__" and not stacks.is_users(namespace.get("__file__") or "<none>")


def effect(event: str, arguments: tuple[Any, ...], frame: FrameType) -> str | None:
    """Say what an audit event is about to do outside the process, if anything that matters."""
    if event.startswith("socket.") and module_of(frame).startswith("orchestrate."):
        return None  # The view asks its guard.
    if event in _STARTS:
        words = [arguments[1]] if isinstance(arguments[1], str | bytes) else arguments[1]
        return None if _QUESTIONS.fullmatch(" ".join(map(os.fsdecode, words))) else "starts a process"
    if event in ("open", "os.mkdir", "os.rename", "os.remove") and _is_no_effect(event, arguments, frame):
        return None
    return _EFFECTS.get(event, "changes a file")


def _is_no_effect(event: str, arguments: tuple[Any, ...], frame: FrameType) -> bool:
    if isinstance(arguments[0], int):  # A descriptor that is open already.
        return True
    path = os.fsdecode(arguments[0])
    if "__pycache__" in path or path.endswith(".pyc") or ".pyc." in path or path == os.devnull:
        return True
    if event == "open" and not arguments[2] & _WRITING:
        return path.endswith(".py") or not _is_a_pipe(path)  # What is read from a pipe is gone.
    if event == "os.mkdir" and os.path.isdir(path):
        return True
    return any(each.f_code.co_name == "_get_default_tempdir" for each in stacks.walk(frame))  # It tries a write.


def _is_a_pipe(path: str) -> bool:
    status = getattr(os.stat, "__wrapped__", os.stat)  # The view's own would open the file, and bring us here again.
    try:
        return stat.S_ISFIFO(status(path).st_mode)
    except (OSError, ValueError):
        return False


def makes_temporary_folder(frame: FrameType) -> bool:
    return module_of(frame) == "tempfile" and frame.f_code.co_name == "mkdtemp"
