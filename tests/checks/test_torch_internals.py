"""The private names of torch that the checks use are where we expect them, and mean what we expect."""

import inspect
import sys

import pytest
import torch
import torch.distributed as dist
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, post_localSGD_hook
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from orchestrate.checks.rank import torch_internals


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("NEXT_BATCH", ["self"]),
        ("NEXT_INDICES", ["self"]),
        ("NEW_ITERATOR", ["self", "loader"]),
        ("NEW_EPOCH", ["self", "loader", "first_iter"]),
        ("FETCH_IN_WORKER", ["self", "possibly_batched_index"]),
        ("BEFORE_DDP_FORWARD", ["self", "inputs", "kwargs"]),
    ],
)
def test_a_wrapped_function_is_there(name, parameters):
    assert list(inspect.signature(getattr(*getattr(torch_internals, name))).parameters) == parameters


def test_a_modules_own_members():
    model = torch.nn.Sequential(torch.nn.Linear(1, 1, bias=False))
    assert torch_internals.children(model) == [("0", model[0])]
    assert [name for name, _ in torch_internals.own_parameters(model[0])] == ["weight"]


def test_what_an_iterator_knows_of_its_loader():
    loader = DataLoader([1, 2])
    iterator = iter(loader)
    assert torch_internals.dataset_of(iterator) is loader.dataset
    assert torch_internals.sampler_of(iterator) is loader.batch_sampler
    assert torch_internals.workers_seed(iterator) is None
    iterator._num_workers = 1
    assert isinstance(torch_internals.workers_seed(iterator), int)


def test_a_dispatch_mode_is_noticed():
    assert not torch_internals.is_in_dispatch_mode()
    with TorchDispatchMode():
        assert torch_internals.is_in_dispatch_mode()


def test_a_backward_pass_is_noticed():
    seen = []
    weight = torch.ones((), requires_grad=True)
    weight.register_hook(lambda _: seen.append(torch_internals.is_in_backward()))
    weight.backward()
    assert [*seen, torch_internals.is_in_backward()] == [True, False]


@pytest.fixture
def group(monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    monkeypatch.setattr(sys, "excepthook", sys.__excepthook__)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.long
@pytest.mark.parametrize(
    ("hook", "may_differ"), [(default_hooks.allreduce_hook, False), (post_localSGD_hook.post_localSGD_hook, True)]
)
def test_ddps_hooks_are_seen(group, hook, may_differ):
    ddp = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
    assert not torch_internals.may_differ_by_design(ddp)
    ddp.register_comm_hook(None, hook)
    assert torch_internals.may_differ_by_design(ddp) is may_differ


@pytest.mark.long
def test_a_hidden_function_is_not_compiled():
    def hidden(values):
        return values + torch.compiler.is_compiling()

    torch_internals.hide_from_compiler(hidden, with_callees=True)
    assert torch.compile(hidden, backend="eager")(torch.zeros(())) == 0
