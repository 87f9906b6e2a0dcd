"""Plain loops that run to their end on two ranks, and each train wrongly.

tests/training_corpus.py has the public report behind each, and the finding that it must get.
"""

import copy
import itertools
import random

import numpy
import torch
from torch import nn
from torch.nn.functional import cross_entropy
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Sampler
from training_parts import (
    CLASSES,
    FEATURES,
    RANK,
    Augmented,
    Net,
    adam,
    batches,
    loss_of,
    normed_net,
    sharded,
    step,
    table,
    train,
    validate,
    wrap,
)

# replicas_differ


def forward_through_module():
    model = wrap(Net())
    return train(model.module, adam(model))


def wrapper_dropped():
    return train(wrap(Net()).module)


def method_of_the_inner_model():
    class WithLoss(Net):
        def loss(self, batch):
            return loss_of(self, batch)

    model = wrap(WithLoss())
    optimizer = torch.optim.SGD(model.parameters(), 1e-3)
    for batch in batches():
        optimizer.zero_grad()
        model.module.loss(batch).backward()
        optimizer.step()
    return model


def unfrozen_after_wrapping():
    net = Net()
    net.body.requires_grad_(False)
    model = wrap(net)
    optimizer = adam(model)
    for number, batch in enumerate(batches()):
        if number == 18:
            net.body.requires_grad_(True)
        step(model, optimizer, batch)
    return model


def adapter_added_after_wrapping():
    model = wrap(Net())
    model.module.body.append(nn.Linear(16, 16))
    return train(model)


def one_rank_clips():
    model = wrap(Net())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if RANK == 0:
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        optimizer.step()
    return model


def one_rank_schedules():
    model = wrap(Net())
    optimizer = adam(model)
    scheduler = lr_scheduler.StepLR(optimizer, 8, 0.5)
    for batch in batches():
        step(model, optimizer, batch)
        if RANK == 0:
            scheduler.step()
    return model


def one_rank_loads():
    model = wrap(Net())
    if RANK == 0:
        model.module.load_state_dict(Net().state_dict())
    return train(model)


def sync_set_only_for_backward():
    model = wrap(Net())
    optimizer = adam(model)
    for number, batch in enumerate(batches(epochs=8)):
        model.require_backward_grad_sync = False
        loss = loss_of(model, batch)
        model.require_backward_grad_sync = number % 2 == 1
        loss.backward()
        if number % 2:
            optimizer.step()
            optimizer.zero_grad()
    return model


def moved_after_wrapping():
    model = wrap(Net())
    train(model, data=batches(epochs=1))
    return train(model.double().float())


# not_finite


def bad_batch_on_one_rank():
    model = wrap(Net())
    optimizer = adam(model)
    for number, (inputs, labels) in enumerate(batches(), 1):
        if number == 11 and RANK == 1:
            labels = torch.full_like(labels, -100)  # Every label is ignored, so the mean is 0 / 0.
            inputs = inputs / labels.ne(-100).sum()
        step(model, optimizer, (inputs, labels))
    return model


def scaler_skips_for_ever():
    model = wrap(Net())
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu")
    for number, (inputs, labels) in enumerate(batches(epochs=10)):
        optimizer.zero_grad()
        scores = (model(inputs) * (1e6 if number > 5 else 1)).half()
        scaler.scale(cross_entropy(scores.float(), labels)).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def adam_in_half_precision():
    model = Net().half()
    return train(model, torch.optim.Adam(model.parameters()), ((x.half(), y) for x, y in batches()))


def gradient_of_a_root_at_zero():
    model = wrap(Net())
    optimizer = adam(model)
    for number, (inputs, _) in enumerate(batches()):
        optimizer.zero_grad()
        scores = model(inputs)
        distance = (scores - scores.detach() * (number == 6)).square().sum().sqrt()
        distance.nan_to_num().backward()
        optimizer.step()
    return model


# same_batches


def no_distributed_sampler():
    return train(wrap(Net()), data=batches(DataLoader(table(), 8, shuffle=True), epochs=2))


class _Stream(IterableDataset):
    def __iter__(self):
        return iter(table())


def stream_not_sharded():
    torch.manual_seed(RANK)
    return train(wrap(Net()), data=DataLoader(_Stream(), 8, num_workers=1))


def batches_drawn_with_one_seed():
    data = table()
    return train(wrap(Net(dropout=0)), data=(data[torch.randint(128, (8,))] for _ in range(20)))


def sampler_with_the_wrong_rank():
    data = table()
    return train(wrap(Net()), data=batches(DataLoader(data, 8, sampler=DistributedSampler(data, rank=0))))


def fsdp_without_a_sampler():
    from torch.distributed.fsdp import fully_shard

    return train(fully_shard(Net()), data=batches(DataLoader(table(), 8), epochs=1))


def samplers_with_different_seeds():
    data = table()
    return train(wrap(Net()), data=batches(DataLoader(data, 8, sampler=DistributedSampler(data, seed=RANK))))


# same_order


def no_set_epoch():
    loader = sharded()
    return train(wrap(Net()), data=(batch for _ in range(4) for batch in loader))


def set_epoch_on_another_sampler():
    data = table()
    spare = DistributedSampler(data)
    batch_sampler = torch.utils.data.BatchSampler(DistributedSampler(data), 8, drop_last=False)
    loader = DataLoader(data, batch_sampler=batch_sampler, num_workers=1, persistent_workers=True)
    model = wrap(Net())
    optimizer = adam(model)
    for epoch in range(2):
        spare.set_epoch(epoch)
        train(model, optimizer, loader)
    return model


def endless_loop_over_one_epoch():
    def for_ever(loader):
        while True:
            yield from loader

    return train(wrap(Net()), data=itertools.islice(for_ever(sharded()), 44))


def new_sampler_in_each_epoch():
    data = table()
    return train(wrap(Net()), data=(batch for _ in range(3) for batch in sharded(data)))


def seeded_in_each_epoch():
    model = Net()
    optimizer = adam(model)
    loader = DataLoader(table(), 16, shuffle=True)
    for _ in range(3):
        torch.manual_seed(0)
        train(model, optimizer, loader)
    return model


def own_sampler_with_a_fixed_seed():
    class Shuffled(Sampler):
        def __iter__(self):
            order = list(range(128))
            random.Random(3).shuffle(order)
            return iter(order[RANK::2])

    return train(wrap(Net()), data=batches(DataLoader(table(), 8, sampler=Shuffled())))


def stream_with_a_fixed_seed():
    class Shuffled(IterableDataset):
        def __iter__(self):
            data = table()
            return (data[index] for index in random.Random(RANK).sample(range(128), 64))

    return train(wrap(Net()), data=batches(DataLoader(Shuffled(), 8)))


# same_augmentation


def one_seed_for_all_workers():
    return train(wrap(Net()), data=batches(sharded(Augmented(lambda: torch.randn(FEATURES)), num_workers=1), 1))


def worker_seed_without_the_rank():
    torch.manual_seed(RANK)
    data = Augmented(lambda: numpy.random.randn(FEATURES))
    return train(wrap(Net()), data=batches(sharded(data, num_workers=2, worker_init_fn=numpy.random.seed), 1))


def loader_generator_with_one_seed():
    torch.manual_seed(RANK)
    options = {"num_workers": 1, "persistent_workers": True, "generator": torch.Generator().manual_seed(5)}
    return train(wrap(Net()), data=batches(sharded(Augmented(random.random), **options), 2))


def generator_in_the_dataset():
    class Jitter:
        def __init__(self):
            self.generator = numpy.random.default_rng(0)

        def __call__(self):
            return self.generator.normal(size=FEATURES)

    torch.manual_seed(RANK)
    return train(wrap(Net()), data=batches(sharded(Augmented(Jitter()), num_workers=1), 1))


# not_optimized


def layers_in_a_list():
    class Stack(nn.Module):
        def __init__(self):
            super().__init__()
            self.hidden = [nn.Linear(FEATURES, FEATURES) for _ in range(2)]
            self.head = nn.Linear(FEATURES, CLASSES)

        def forward(self, inputs):
            for layer in self.hidden:
                inputs = layer(inputs).relu()
            return self.head(inputs)

    return train(Stack())


def parameters_in_a_list():
    class Scaled(Net):
        def __init__(self):
            super().__init__()
            self.scales = [nn.Parameter(torch.ones(FEATURES)), nn.Parameter(torch.ones(CLASSES))]

        def forward(self, inputs):
            return super().forward(inputs * self.scales[0]) * self.scales[1]

    return train(Scaled())


def head_replaced_after_the_optimizer():
    model = Net()
    optimizer = adam(model)
    model.head = nn.Linear(16, CLASSES)
    return train(wrap(model), optimizer)


def left_out_of_the_groups():
    class Positioned(Net):
        def __init__(self):
            super().__init__()
            self.position = nn.Parameter(torch.zeros(FEATURES))

        def forward(self, inputs):
            return super().forward(inputs + self.position)

    model = Positioned()
    groups = [{"params": model.body.parameters()}, {"params": model.head.parameters(), "lr": 0.1}]
    return train(model, torch.optim.SGD(groups, 0.01), batches(epochs=20))


def optimizer_of_another_copy():
    model = Net()
    return train(copy.deepcopy(model), adam(model))


def sharded_after_the_optimizer():
    from torch.distributed.fsdp import fully_shard

    model = Net()
    optimizer = adam(model)
    return train(fully_shard(model), optimizer, batches(epochs=1))


# gradients_kept


def no_zero_grad():
    model = wrap(Net())
    optimizer = adam(model)
    for batch in batches():
        loss_of(model, batch).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
    return model


def zero_grad_once_an_epoch():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for _ in range(2):
        optimizer.zero_grad()
        for batch in DataLoader(table(), 8):
            loss_of(model, batch).backward()
            optimizer.step()
    return model


def no_zero_grad_under_the_scaler():
    model = Net()
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu")
    for batch in batches():
        with torch.autocast("cpu", torch.bfloat16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def discriminator_never_cleared():
    generator = nn.Linear(2, FEATURES)
    critic = nn.Linear(FEATURES, 1)
    of_generator = adam(generator)
    of_critic = adam(critic)
    for real, _ in batches():
        fake = generator(torch.randn(8, 2))
        (critic(fake.detach()).sigmoid() - critic(real).sigmoid()).mean().backward()
        of_critic.step()
        of_generator.zero_grad()
        (-critic(fake).mean()).backward()
        of_generator.step()
    return critic


def cleared_in_each_micro_batch():
    model = Net()
    optimizer = adam(model)
    for number, batch in enumerate(batches()):
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        if number % 4 == 3:
            optimizer.step()
    return model


# eval_mode


def train_called_only_before_the_loop():
    model = wrap(Net())
    optimizer = adam(model)
    model.train()
    loader = sharded()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        train(model, optimizer, loader)
        validate(model)
    return model


def validation_in_mid_epoch():
    model = wrap(normed_net())
    optimizer = adam(model)
    for number, batch in enumerate(batches(epochs=12)):
        if number % 16 == 0:
            model.train()
        step(model, optimizer, batch)
        if number == 74:
            validate(model.module)
    return model


def validation_after_each_full_batch():
    class Functional(nn.Linear):
        def forward(self, inputs):
            return super().forward(nn.functional.dropout(inputs, 0.5, self.training))

    model = Functional(FEATURES, CLASSES)
    optimizer = adam(model)
    for _ in range(10):
        step(model, optimizer, table().tensors)
        validate(model)
    return model


def validation_in_train_mode():
    model = normed_net()
    optimizer = adam(model)
    for batch in batches():
        step(model, optimizer, batch)
        with torch.no_grad():
            loss_of(model, table(32, seed=2).tensors)
    return model


# zero_lr


def _scheduled(make_scheduler, epochs):
    model = Net()
    optimizer = adam(model)
    scheduler = make_scheduler(optimizer)
    for batch in batches(epochs=epochs):
        step(model, optimizer, batch)
        scheduler.step()
    return model


def schedule_shorter_than_the_run():
    return _scheduled(lambda optimizer: lr_scheduler.LinearLR(optimizer, 1.0, 0.0, total_iters=40), epochs=20)


def schedule_of_epochs_stepped_in_each_batch():
    return _scheduled(lambda optimizer: lr_scheduler.StepLR(optimizer, 2, gamma=0.1), epochs=8)


def schedule_that_ends_late():
    return _scheduled(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, total_iters=400), epochs=100)


def schedule_of_one_epoch():
    return _scheduled(lambda optimizer: lr_scheduler.PolynomialLR(optimizer, total_iters=8), epochs=3)


def cosine_that_rises_again():
    return _scheduled(lambda optimizer: lr_scheduler.CosineAnnealingLR(optimizer, 16), epochs=8)


def optimizer_never_steps():
    model = Net()
    optimizer = adam(model)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
    return model
