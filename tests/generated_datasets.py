"""Writes programs whose datasets depend on process state in seeded combinations of ways.

Each program's `main` returns the batches of two passes. Plain Python, which forks, is the reference.
"""

import random
import re
import textwrap
from typing import NamedTuple


class Trait(NamedTuple):
    item: str  # An expression of `self` and `i`, for __getitem__.
    set_up: str = ""  # Statements on `data`, for main. N stands for a random number.
    top: str = ""  # Statements for the top of the module.


# The worker server can give a worker these exactly.
SENDABLE = {
    "python_generator": Trait("randint(0, 999)", top="from random import randint"),
    "numpy_generator": Trait("int(draw(999))", top="from numpy.random import randint as draw"),
    "held_generators": Trait(
        "[self.draw(), float(torch.rand((), generator=self.gen))]",
        "data.draw, data.gen = random.random, torch.default_generator",
    ),
    "own_generator": Trait("int(self.rng.integers(999))", "data.rng = np.random.default_rng(N); data.rng.random(N)"),
    "array_subclass": Trait(
        "int(self.signal[i]) * self.signal.rate",
        "data.signal = np.arange(8).view(Signal); data.signal.rate = N",
        "class Signal(np.ndarray):\n    def __array_finalize__(self, other):\n"
        "        self.rate = getattr(other, 'rate', 1)",
    ),
    "masked_array": Trait(
        "int(self.masked[i:].sum())", "data.masked = np.ma.array(np.arange(9), mask=np.arange(9) % 3 == 1)"
    ),
    "views": Trait(
        "[self.base.__setitem__(i, N), int(self.view[7 - i]), int(self.twin[i]), self.view.strides]",
        "data.base = np.arange(8); data.view = data.base[::-1]; data.twin = torch.from_numpy(data.base)",
    ),
    "layout": Trait(
        "[self.wide.flags.writeable, self.wide.strides, self.columns.ravel('K')[i].item()]",
        "data.wide = np.broadcast_to(np.arange(4), (N, 4)); data.columns = np.arange(24).reshape(4, 6).T[::2]",
    ),
    "renamed_memmap": Trait(
        "[int(self.moved[i]), self.moved.mode]",
        "np.save('m.npy', np.arange(8) + N); data.moved = np.load('m.npy', mmap_mode='r')\n"
        "os.rename('m.npy', 'moved.npy'); np.save('m.npy', np.zeros(8, int))",
    ),
    "descriptor": Trait(
        "os.pread(self.fd, 1, i)[0]",
        "Path('d.bin').write_bytes(bytes(range(N, N + 8))); data.fd = os.open('d.bin', os.O_RDONLY)\n"
        "os.unlink('d.bin')",
    ),
    "descriptor_of_a_folder": Trait(
        "os.access('N', os.F_OK, dir_fd=self.folder)",
        "os.makedirs('folder/N'); data.folder = os.open('folder', os.O_RDONLY)",
    ),
    "changed_global": Trait("TABLE['k'] * i", "TABLE['k'] = N", "TABLE = {'k': 0}"),
    "aliased_global": Trait("[self.seen.append(i), list(SEEN)]", "data.seen = SEEN", "SEEN = []"),
    "class_attribute": Trait("self.scale * i", "Data.scale = N"),
    "replaced_method": Trait(
        "Maths.shift(i)",
        "Maths.shift = staticmethod(lambda i: i + N)",
        "class Maths:\n    @staticmethod\n    def shift(i):\n        return i",
    ),
    "computed_name": Trait(
        "getattr(sys.modules[__name__], 'HID' + 'DEN').value",
        "globals()['HIDDEN'] = types.SimpleNamespace(value=N)",
        "HIDDEN = None",
    ),
    "sentinel": Trait("self.missing is dataclasses.MISSING", "data.missing = dataclasses.MISSING"),
    "global_set": Trait(
        "list(self.ids)[i]", "data.ids = IDS", "IDS = set(range(0, 8000, 64)) - set(range(0, 4000, 128))"
    ),
    "counter": Trait("next(COUNTER)", "next(COUNTER)", "COUNTER = iter(range(N, 999))"),
    "environment": Trait(
        "[os.environ['LATE'], str(torch.ones(1).dtype)]",
        "os.environ['LATE'] = 'N'; torch.set_default_dtype(torch.float64)",
    ),
    "process_name": Trait("multiprocessing.current_process().name"),
    "worker_info": Trait("torch.utils.data.get_worker_info().seed"),
}

# With these, the loader must warn and fork.
UNSENDABLE = {
    "replaced_memmap": Trait(
        "int(self.mapped[i])",
        "np.save('a.npy', np.arange(8)); data.mapped = np.load('a.npy', mmap_mode='r')\n"
        "np.save('b.npy', np.arange(8) + N); os.replace('b.npy', 'a.npy')",
    ),
    "set_order": Trait(
        "list(self.numbers)[i]", "data.numbers = set(range(2000)); data.numbers -= set(range(1990)) - {5, 40}"
    ),
    "module_by_path": Trait(
        "self.config.SCALE * i",
        "Path('other.py').write_text('SCALE = N'); spec = importlib.util.spec_from_file_location('csv', 'other.py')\n"
        "data.config = importlib.util.module_from_spec(spec); spec.loader.exec_module(data.config)",
    ),
    "registered_module": Trait(
        "self.scaled(i)",
        "Path('other2.py').write_text('def scaled(i): return i * N')\n"
        "spec = importlib.util.spec_from_file_location('colorsys', 'other2.py')\n"
        "module = sys.modules['colorsys'] = importlib.util.module_from_spec(spec); spec.loader.exec_module(module)\n"
        "data.scaled = module.scaled",
    ),
    "own_getstate": Trait(
        "self.cache.value",
        "data.cache = Cache(); data.cache.value = N",
        "class Cache:\n    value = 0\n    def __getstate__(self):\n        return {}",
    ),
    "counting_dict": Trait(
        "self.doubled['k']",
        "data.doubled = Doubled(); data.doubled['k'] = N",
        "class Doubled(dict):\n    def __setitem__(self, key, value):\n        super().__setitem__(key, 2 * value)",
    ),
    "subclass_attribute": Trait(
        "getattr(self.table, 'unit', None)",
        "data.table = Table(int); data.table.unit = N",
        "class Table(collections.defaultdict):\n    pass",
    ),
    "warm_cache": Trait(
        "order()[i]", "random.seed(N); order()", "@functools.cache\ndef order():\n    return random.sample(range(8), 8)"
    ),
    "advanced_generator": Trait("next(STREAM)", "next(STREAM)", "STREAM = (n for n in range(N, 999))"),
    "thread_local": Trait("LOCAL.__dict__.get('value')", "LOCAL.value = N", "LOCAL = threading.local()"),
    "patched_package": Trait("string.digits[i]", "string.digits = 'N' * 8"),
    "patched_builtins": Trait("round(i / 3, 1)", "import builtins; builtins.round = lambda *_: N"),
    "package_registry": Trait(
        "mimetypes.guess_type('a.zzz')[0]", "mimetypes.add_type('x/N', '.zzz'); mimetypes.types_map"
    ),
    "print_options": Trait("str(np.ones(1) / 3)", "np.set_printoptions(precision=2)"),
    "decimal_context": Trait("str(decimal.Decimal(1) / 7)", "decimal.getcontext().prec = 3"),
    "keyed_by_id": Trait(
        "self.labels.get(id(self.things[i]))",
        "data.things = [[] for _ in range(8)]; data.labels = {id(t): N for t in data.things}",
    ),
    "gradient": Trait(
        "str(self.weight.grad)", "data.weight = torch.nn.Parameter(torch.ones(1)); (data.weight * N).sum().backward()"
    ),
    "open_file": Trait("self.file.tell()", "data.file = open(__file__, 'rb'); data.file.read(N)"),
}

PROGRAM = """\
import collections, dataclasses, decimal, functools, importlib.util, mimetypes, multiprocessing, os, random, string
import sys, tempfile, threading, types
from pathlib import Path
import numpy as np
import torch
{top}

class Data({base}):
    scale = 1
    def __len__(self):
        return 8
    def __iter__(self):
        return map(self.__getitem__, range(8))
    def __getitem__(self, i):
        return [{items}]

def main(cfg=None):
    os.chdir(tempfile.mkdtemp(dir="."))
    data = Data()
{set_up}
    torch.manual_seed({seed})
    loader = torch.utils.data.DataLoader(data, collate_fn=list, **{options})
    return [list(loader) for _ in range(2)]
"""


def write(names, seed):
    """Return the source of a program with those traits."""
    rng = random.Random(seed)
    traits = [_with_number((SENDABLE | UNSENDABLE)[name], rng.randrange(2, 99)) for name in names]
    is_iterable = rng.random() < 0.3
    options = {
        "num_workers": rng.randint(1, 3),
        "batch_size": rng.randint(1, 3),
        "persistent_workers": rng.random() < 0.5,
    }
    return PROGRAM.format(
        top="\n".join(trait.top for trait in traits),
        base="torch.utils.data.IterableDataset" if is_iterable else "torch.utils.data.Dataset",
        items=", ".join(trait.item for trait in traits),
        set_up=textwrap.indent("\n".join(trait.set_up for trait in traits), "    "),
        seed=seed,
        options=options | {"shuffle": not is_iterable and rng.random() < 0.5},
    )


def _with_number(trait, number):
    return Trait(*(re.sub(r"\bN\b", str(number), code) for code in trait))
