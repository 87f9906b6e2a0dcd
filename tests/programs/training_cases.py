"""Runs one program of the training checks' corpus, which the first argument names, and prints a checksum of its result.

All ranks begin with one seed, as in many real programs.
"""

import os
import random
import sys

import numpy
import torch
import torch.distributed as dist
import training_compiled
import training_designs
import training_frameworks
import training_mistakes
import training_parts

os.environ["HF_HUB_OFFLINE"] = "1"
case = sys.argv[1]
modules = (training_mistakes, training_designs, training_compiled, training_frameworks)
(module,) = [each for each in modules if hasattr(each, case)]
if module is not training_frameworks:
    dist.init_process_group("gloo")
torch.manual_seed(0)
numpy.random.seed(0)
random.seed(0)
print("checksum", training_parts.checksum(getattr(module, case)()))
dist.barrier()
