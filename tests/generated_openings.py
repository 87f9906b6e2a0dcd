"""Seeded programs that do things before and between their imports, and then print all that those could have changed."""

import random

BESIDE = {
    "settings.py": "import os\nos.environ['OMP_NUM_THREADS'] = '1'\nSIZE = 3",
    "vendor/helper.py": "WHICH = 'vendor'",
    "helper.py": "WHICH = 'own'",
    "../site-packages/small.py": "import gettext, os\ngettext.gettext('')\nos.environ['MKL_NUM_THREADS'] = '1'",
    "../site-packages/noisy.py": "print('noisy was imported')",
}
HARMLESS = [
    "seen.append(os.environ.get('RANK'))",
    "seen.append(len(open(__file__).read()))",
    "seen.append('torch' in sys.modules)",
    "os.environ['OMP_NUM_THREADS'] = '2'",
    "os.environ.setdefault('OPENBLAS_NUM_THREADS', '1')",
    "os.environ['TORCH_LOGS'] = '+dtensor'",
    "os.environ['TORCHDYNAMO_VERBOSE'] = '1'",
    "os.environ['ATEN_CPU_CAPABILITY'] = 'default'",
    "os.environ['TQDM_MININTERVAL'] = '7'",
    "os.environ['GROWN'] = os.environ.get('GROWN', '') + 'x'",
    "os.environ['TQDM_NCOLS'] = str(50 + int(os.environ['RANK']))",
    "os.environ['OMP_NUM_THREADS'] = str(1 + int(os.environ['RANK']))",
    "sys.path.insert(0, os.path.join(HERE, 'vendor'))",
    "warnings.filterwarnings('ignore', category=UserWarning)",
    "warnings.simplefilter('default', FutureWarning)",
    "warnings.simplefilter('ignore', type('Mine', (Warning,), {}))",
    "logging.basicConfig(level=logging.INFO)",
    "sys.stderr = open(2, 'w', buffering=1, closefd=False)",
    "import numpy; seen.append(numpy.random.Generator.__name__)",
    "import settings",
    "import small",
    "import noisy",
    "import omegaconf, yaml; seen.append(omegaconf.OmegaConf.__name__)",
]
# A warm start that ran these once for all ranks, or twice in one, or after the imports, would get them wrong.
TRAPS = [
    "open(f'{OUT}/log{os.environ[\"RANK\"]}.txt', 'a').write('x')",
    "int(os.environ['RANK']) and open(f'{OUT}/second.txt', 'a').write('x')",
    "print('starting')",
    "int(os.environ['RANK']) and print('on the second rank')",
    "thread = threading.Thread(target=seen.append, args=['thread']); thread.start(); thread.join()",
    "random.seed(0); is_seeded = True",
    "logging.basicConfig(level=logging.DEBUG, format='%(name)s')",
    "warnings.warn = lambda *_, **__: None",
    "atexit.register(print, 'bye')",
]
IMPORTS = ["import numpy", "import tqdm", "from torch import nn", "import torch.distributed as dist", "import pandas"]
FRAMEWORKS = ["import lightning", "from transformers import Trainer", "import datasets", "import sklearn.metrics"]
HEAD = """\
import atexit, logging, os, random, sys, threading, warnings
HERE = os.path.dirname(os.path.abspath(__file__))
OUT = sys.argv[1]
sys.path.append(os.path.join(HERE, "../site-packages"))
seen = []
is_seeded = False
"""
REPORT = """
print(seen, is_seeded and random.random())
print([(action, category.__name__) for action, _, category, *_ in warnings.filters if "sympy" not in str(category)])
import torch, torch._dynamo, threadpoolctl, tqdm, helper
print(torch.get_num_threads())
print(sorted((pool["filepath"], pool["num_threads"]) for pool in threadpoolctl.threadpool_info()))
print(torch.backends.cpu.get_cpu_capability(), torch._dynamo.config.verbose)
print(logging.getLogger("torch.distributed.tensor").level)
print(tqdm.tqdm(file=open(os.devnull, "w")).mininterval, tqdm.tqdm(file=open(os.devnull, "w")).ncols, helper.WHICH)
print([os.environ.get(name) for name in ("GROWN", "KMP_INIT_AT_FORK", "PYTORCH_NVML_BASED_CUDA_CHECK")])
print(len(logging.root.handlers), logging.getLogger("lightning.pytorch").propagate, sys.gettrace(), sys.getprofile())
if "lightning" in sys.modules:
    print(lightning.pytorch.utilities.rank_zero_only.rank)
"""


def generated(seed):
    rng = random.Random(seed)
    before = rng.sample(HARMLESS, rng.randint(1, 4))
    if rng.random() < 0.35:
        before.insert(rng.randint(0, len(before)), rng.choice(TRAPS))
    imports = ["import torch", *rng.sample(IMPORTS, rng.randint(0, 2))]
    if seed % 3 == 2:
        imports += rng.sample(FRAMEWORKS, rng.randint(1, 2))
    among = [*imports, *rng.sample(HARMLESS + TRAPS, rng.randint(0, 2))]
    rng.shuffle(among)
    return HEAD + "\n".join([*before, *among]) + REPORT
