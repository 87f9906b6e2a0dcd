"""The internals that the hook modules lean on are where we expect them."""

import importlib
import inspect
import pkgutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.pool import ThreadPool

import pytest

from orchestrate.job.patches import python_hooks, torch_hooks
from orchestrate.util import stacks

HOOKS = {
    "hydra.main:_run_hydra": ["args", "task_function"],
    "hydra._internal.hydra:Hydra.multirun": ["config_name", "task_function", "overrides"],
    "hydra.core.plugins:Plugins.instantiate_sweeper": ["hydra_context", "task_function", "config"],
    "hydra.core.plugins:Plugins.instantiate_launcher": ["hydra_context", "task_function", "config"],
    "hydra._internal.core_plugins.basic_sweeper:BasicSweeper.split_arguments": ["overrides", "max_batch_size"],
    "hydra._internal.core_plugins.basic_sweeper:BasicSweeper.validate_batch_is_legal": ["batch"],
    "hydra._internal.config_loader_impl:ConfigLoaderImpl._apply_overrides_to_config": ["overrides", "cfg"],
    "hydra._internal.defaults_list:Overrides": ["repo", "overrides_list"],
    "submitit:SlurmExecutor._make_submission_file_text": ["command", "uid"],
    "torch.distributed.rendezvous:_create_c10d_store": ["hostname", "port", "rank", "world_size", "timeout"],
    "torch.distributed.distributed_c10d:_new_process_group_helper": ["group_size"],
    "torch.utils.data.dataloader:_DatasetKind.create_fetcher": ["dataset"],
    "hydra.plugins.config_source:ConfigSource._get_header_dict": ["config_text"],
    "torch.distributed.fsdp._init_utils:_init_intra_and_inter_node_groups": ["num_devices_per_node"],
    "runpy:_run_module_as_main": ["mod_name"],
    "torch.cuda:_lazy_call": ["callable"],
    "torch.utils.data.dataloader:_MultiProcessingDataLoaderIter._try_get_data": ["timeout"],
}


@pytest.mark.parametrize("name", HOOKS)
def test_it_is_there_with_its_parameters(name):
    assert set(HOOKS[name]) <= inspect.signature(pkgutil.resolve_name(name)).parameters.keys()


@pytest.fixture
def group(monkeypatch):
    """A group of one rank in this process, with its store and the calls of the helper that made it."""
    dist = importlib.import_module("torch.distributed")
    make = dist.distributed_c10d._new_process_group_helper
    calls = []
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    monkeypatch.setattr(
        dist.distributed_c10d,
        "_new_process_group_helper",
        lambda size, *args, **kwargs: calls.append((size, make(size, *args, **kwargs))) or calls[0][1],
    )
    dist.init_process_group("gloo", store=(store := dist.HashStore()), rank=0, world_size=1)
    yield dist, store, calls
    dist.destroy_process_group()


def stack_within(monkeypatch, owner, name, action):
    """Return the stack at the first call of a function."""
    original = getattr(owner, name)
    found = []

    def spy(*args, **kwargs):
        found.append([stacks.describe(frame) for frame in stacks.walk(sys._getframe())])
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, spy)
    action()
    return found[0]


def test_joining_makes_its_group_store_and_excepthook_where_we_look(group):
    dist, store, [(size, made)] = group
    assert (size, made[0]) == (1, dist.group.WORLD)
    torch_hooks.default_store().set("key", "value")
    assert store.num_keys()
    assert torch_hooks.default_store().get("key") == b"value"
    assert sys.excepthook is not sys.__excepthook__ is torch_hooks.unwrap_excepthook(sys.excepthook)


@pytest.mark.long
def test_a_rank_that_waits_in_ddps_first_check_is_seen_to_wait(group, monkeypatch):
    nn = importlib.import_module("torch.nn")
    dist = group[0]
    stack = stack_within(
        monkeypatch,
        dist,
        "_verify_params_across_processes",
        lambda: nn.parallel.DistributedDataParallel(nn.Linear(1, 1)),
    )
    assert stacks.distributed_call(stack) == "_verify_param_shape_across_processes"


def test_a_rank_that_waits_for_a_batch_is_seen_to_wait_for_that_worker(monkeypatch):
    batches = iter(importlib.import_module("torch.utils.data").DataLoader([0], num_workers=1))
    assert torch_hooks.awaited_worker(batches) == (0, batches._workers[0].pid, "")
    assert stacks.waits_for_worker(stack_within(monkeypatch, batches, "_try_get_data", lambda: list(batches)))


def test_the_store_serves_without_the_rest_of_torch():
    program = """
import sys
from orchestrate.job.patches import torch_store

store = torch_store.load()("127.0.0.1", 0, is_master=True, wait_for_workers=False)
store.set("key", "value")
print(store.get("key"), "torch.nn" in sys.modules)
"""
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    assert done.stdout == "b'value' False\n"
    assert "warning" not in done.stderr


def test_the_store_comes_from_the_whole_of_a_torch_that_has_changed(tmp_path):
    (tmp_path / "torch").mkdir()
    (tmp_path / "torch/__init__.py").write_text("import torch._C")
    (tmp_path / "torch/_C.py").touch()
    (tmp_path / "torch/distributed.py").write_text("TCPStore = 'the public class'")
    program = "from orchestrate.job.patches import torch_store; print(torch_store.load())"
    done = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True, check=True)
    assert done.stdout == "the public class\n"
    assert "runs without the quick start of its store" in done.stderr


def test_a_batch_script_runs_its_job_without_numpy_and_can_still_import_it():
    program = """
import sys
from orchestrate.job.patches import submitit_hooks
from orchestrate.util import patching

def replace():
    sys.modules["submitit.core.submission"].process_job = lambda folder: print(folder, "numpy" in sys.modules)

patching.after_import("submitit.core.submission", replace)
submitit_hooks.process_job("folder")
import numpy
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "folder False\n"


def test_the_flight_recorder_answers():
    assert b"version" in importlib.import_module("torch")._C._distributed_c10d._dump_fr_trace_json(
        includeCollectives=False
    )


@pytest.mark.parametrize("kind", [ThreadPoolExecutor, ThreadPool])
def test_a_thread_pool_can_be_made_anew(kind):
    with kind(3) as pool:
        make, arguments = python_hooks.reduce_thread_pool(pool)
    assert (make, arguments[0]) == (kind, 3)
