"""What the programs of the training checks' tests share: a model, data, and a plain loop."""

import hashlib
import os
import random

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, Dataset, DistributedSampler, TensorDataset

RANK = int(os.environ.get("RANK", "0"))
RANKS = int(os.environ.get("WORLD_SIZE", "1"))
FEATURES = 8
CLASSES = 4


class Net(nn.Module):
    def __init__(self, dropout=0.1):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(FEATURES, 16), nn.Tanh(), nn.Dropout(dropout))
        self.head = nn.Linear(16, CLASSES)

    def forward(self, inputs):
        return self.head(self.body(inputs))


def normed_net():
    return nn.Sequential(nn.Linear(FEATURES, 16), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, CLASSES))


def table(items=128, seed=1):
    inputs = torch.randn(items, FEATURES, generator=torch.Generator().manual_seed(seed))
    return TensorDataset(inputs, inputs[:, :CLASSES].argmax(1))


class Augmented(Dataset):
    """`noise` returns what is added to an item."""

    def __init__(self, noise):
        self.items = table()
        self.noise = noise

    def __len__(self):
        return len(self.items)

    def __getitem__(self, index):
        inputs, label = self.items[index]
        return inputs + 0.1 * torch.as_tensor(self.noise(), dtype=torch.float32), label


def sharded(dataset=None, batch_size=8, **options):
    dataset = table() if dataset is None else dataset
    return DataLoader(dataset, batch_size, sampler=DistributedSampler(dataset), **options)


def batches(loader=None, epochs=4):
    """Yield the batches of several epochs, each in an order of its own."""
    loader = sharded() if loader is None else loader
    for epoch in range(epochs):
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from loader


def wrap(model, **options):
    return nn.parallel.DistributedDataParallel(model, **options)


def adam(model, lr=0.01):
    return torch.optim.AdamW(model.parameters(), lr)


def loss_of(model, batch):
    inputs, labels = batch
    return cross_entropy(model(inputs), labels)


def step(model, optimizer, batch):
    optimizer.zero_grad()
    loss_of(model, batch).backward()
    optimizer.step()


def train(model, optimizer=None, data=None):
    optimizer = optimizer or adam(model)
    for batch in batches() if data is None else data:
        step(model, optimizer, batch)
    return model


def validate(model, loader=None):
    """Leaves the model in eval mode."""
    model.eval()
    with torch.no_grad():
        return sum(loss_of(model, batch).item() for batch in loader or DataLoader(table(32, seed=2), 8))


def average_weights(model):
    for parameter in model.parameters():
        dist.all_reduce(parameter.data)
        parameter.data /= RANKS


def checksum(model):
    """Return a checksum of the weights, the buffers, the gradients and the states of the three generators."""
    tensors = [*model.parameters(), *model.buffers(), *(each.grad for each in model.parameters())]
    digest = hashlib.sha256(repr((random.getstate(), numpy.random.get_state()[1:3])).encode())
    for tensor in [torch.get_rng_state(), *tensors]:
        if tensor is not None:
            local = tensor.to_local() if hasattr(tensor, "to_local") else tensor
            digest.update(repr(local.detach().to_dense().tolist()).encode())
    return digest.hexdigest()[:16]
