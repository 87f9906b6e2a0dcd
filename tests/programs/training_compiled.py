"""Compiles parts of a training, and prints each graph that the compiler makes."""

import copy

import torch
import training_parts
from torch import nn
from training_parts import Net, adam, batches, loss_of, step, train, validate, wrap


def _backend(graph, inputs):
    print("graph", [str(node.target) for node in graph.graph.nodes if node.op == "call_method"], len(graph.graph.nodes))
    return graph.forward


def _with_validations(model, take_step):
    for number, batch in enumerate(batches(epochs=3)):
        take_step(batch)
        if number % 10 == 9:
            validate(model)
            model.train()
    return model


def compiled_wrapper():
    model = torch.compile(wrap(Net()), backend=_backend)
    optimizer = adam(model)
    return _with_validations(model, lambda batch: step(model, optimizer, batch))


def compiled_within_the_wrapper():
    class MakesLayers(Net):
        def forward(self, inputs):
            return nn.Sequential(nn.Tanh()).eval()(super().forward(inputs))

    model = wrap(torch.compile(MakesLayers(), backend=_backend, fullgraph=True))
    optimizer = adam(model)
    return _with_validations(model, lambda batch: step(model, optimizer, batch))


def compiled_step():
    model = wrap(Net())
    optimizer = adam(model)
    return _with_validations(model, torch.compile(lambda batch: step(model, optimizer, batch), backend=_backend))


def compiled_optimizer():
    model = Net()
    optimizers = [adam(model.body), adam(model.head)]
    steps = [torch.compile(optimizers[0].step, backend=_backend), optimizers[1].step]

    def take_step(batch):
        model.zero_grad()
        loss_of(model, batch).backward()
        for each in steps:
            each()

    return _with_validations(model, take_step)


def compiled_loop():
    model = Net()
    return torch.compile(train, backend=_backend)(model, adam(model), training_parts.sharded())


def compiled_with_backward():
    """The compiled function has the backward pass too, and makes and copies a layer."""
    torch._dynamo.config.trace_autograd_ops = True
    model = Net()
    optimizer = adam(model)

    @torch.compile(backend=_backend)
    def forward_and_backward(batch):
        copy.deepcopy(nn.Linear(1, 1)).eval()
        torch.autograd.backward(loss_of(model, batch))

    def take_step(batch):
        optimizer.zero_grad()
        forward_and_backward(batch)
        optimizer.step()

    return _with_validations(model, take_step)


def compiled_and_bypassed():
    model = wrap(Net())
    return train(torch.compile(model.module, backend=_backend), adam(model))


def counted_operations():
    """A dispatch mode sees every operation, as a tracer does."""
    from torch.utils._python_dispatch import TorchDispatchMode

    class Counter(TorchDispatchMode):
        count = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            self.count += 1
            return function(*args, **kwargs or {})

    with Counter() as counter:
        model = train(Net(), data=batches(epochs=1))
    print("graph", counter.count)
    return model
