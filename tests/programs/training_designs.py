"""Plain loops that train rightly on two ranks, and each look a little like a mistake."""

import contextlib
import copy
import io
import itertools
import random

import numpy
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy, mse_loss
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, Subset
from training_parts import (
    CLASSES,
    FEATURES,
    RANK,
    RANKS,
    Augmented,
    Net,
    adam,
    average_weights,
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

# Parameters that no optimizer updates


def frozen_layers():
    net = Net()
    net.body.requires_grad_(False)
    return train(wrap(net), adam(net.head))


def unfrozen_and_wrapped_again():
    net = Net()
    net.body.requires_grad_(False)
    optimizer = adam(net.head)
    train(wrap(net), optimizer)
    net.body.requires_grad_(True)
    optimizer.add_param_group({"params": net.body.parameters()})
    return train(wrap(net), optimizer)


def head_first_then_all():
    model = Net()
    train(model, adam(model.head))
    return train(model)


def all_first_then_the_head():
    model = train(Net())
    return train(model, adam(model.head), batches(epochs=20))


def teacher_that_gets_gradients():
    teacher = Net().eval()
    student = wrap(Net())
    optimizer = adam(student)
    for inputs, _ in batches(epochs=20):
        optimizer.zero_grad()
        mse_loss(student(inputs), teacher(inputs)).backward()
        optimizer.step()
    return student


def target_network_that_gets_gradients():
    model = Net(dropout=0)
    target = copy.deepcopy(model)
    optimizer = adam(model)
    for number, (inputs, _) in enumerate(batches(epochs=20)):
        optimizer.zero_grad()
        mse_loss(model(inputs), 1 + 0.9 * target(inputs.roll(1, 0))).backward()
        optimizer.step()
        if number == 150:
            target.load_state_dict(model.state_dict())
    return model


def moving_average():
    model = wrap(Net())
    average = copy.deepcopy(model.module)
    optimizer = adam(model)
    for inputs, labels in batches():
        optimizer.zero_grad()
        scores = model(inputs)
        (cross_entropy(scores, labels) + mse_loss(scores, average(inputs))).backward()
        optimizer.step()
        for old, new in zip(average.parameters(), model.parameters(), strict=True):
            old.data.lerp_(new.data, 0.1)
    return average


def master_weights():
    model = Net().bfloat16()
    masters = [each.detach().float().requires_grad_() for each in model.parameters()]
    optimizer = torch.optim.SGD(masters, 1e-7)
    for inputs, labels in batches():
        model.zero_grad()
        loss_of(model, (inputs.bfloat16(), labels)).backward()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            master.grad = parameter.grad.float()
        optimizer.step()
        for master, parameter in zip(masters, model.parameters(), strict=True):
            parameter.data.copy_(master)
    return model


def one_layer_updated_by_hand():
    model = Net()
    optimizer = adam(model.body)
    for batch in batches():
        model.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step()
        for parameter in model.head.parameters():
            parameter.data -= 0.1 * parameter.grad
    return model


def optimized_input():
    model = Net()
    image = torch.randn(1, FEATURES, requires_grad=True)
    optimizer = torch.optim.Adam([image], 0.1)
    for _ in range(30):
        step(model, optimizer, (image, torch.tensor([1])))
    return model


# Several optimizers, and unusual ones


def _gan(critic_steps):
    """All ranks draw the same noise. Each turn leaves gradients in the other model."""
    generator = wrap(nn.Sequential(nn.Linear(2, FEATURES), nn.Dropout(0.1)))
    critic = wrap(nn.Linear(FEATURES, 1))
    of_generator = adam(generator)
    of_critic = adam(critic)
    for number, (real, _) in enumerate(batches(epochs=6), 1):
        generator.eval()
        with torch.no_grad():
            fake = generator(torch.randn(8, 2))
        of_critic.zero_grad()
        scores = critic(torch.cat([fake, real]))
        (scores[:8].mean() - scores[8:].mean()).backward()
        of_critic.step()
        for parameter in critic.parameters():
            parameter.data.clamp_(-0.3, 0.3)
        if number % critic_steps == 0:
            generator.train()
            of_generator.zero_grad()
            (-critic(generator(torch.randn(8, 2))).mean()).backward()
            of_generator.step()
    return generator


def gan():
    return _gan(critic_steps=1)


def gan_with_a_rare_generator():
    return _gan(critic_steps=20)


def two_optimizers_for_one_model():
    model = wrap(Net())
    optimizers = [adam(model.module.body), torch.optim.SGD(model.module.head.parameters(), 0.0)]
    for batch in batches(epochs=10):
        loss_of(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
        model.zero_grad(set_to_none=False)
    return model


def optimizer_in_backward():
    model = Net()
    optimizers = {each: torch.optim.Adam([each]) for each in model.parameters()}

    def update(parameter):
        optimizers[parameter].step()
        optimizers[parameter].zero_grad()

    for parameter in model.parameters():
        parameter.register_post_accumulate_grad_hook(update)
    for batch in batches():
        loss_of(model, batch).backward()
    return model


def lbfgs():
    model = Net(dropout=0)
    optimizer = torch.optim.LBFGS(model.parameters(), 0.1, max_iter=3)

    def closure():
        optimizer.zero_grad()
        loss = loss_of(model, table().tensors)
        loss.backward()
        return loss

    for _ in range(8):
        optimizer.step(closure)
    return model


def zero_redundancy():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = wrap(Net())
    return train(model, ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01))


def sharpness_aware():
    class Twice(torch.optim.SGD):
        def step(self, closure):
            parameters = self.param_groups[0]["params"]
            climbs = [0.05 * each.grad for each in parameters]
            for parameter, climb in zip(parameters, climbs, strict=True):
                parameter.data += climb
            self.zero_grad()
            closure()
            for parameter, climb in zip(parameters, climbs, strict=True):
                parameter.data -= climb
            super().step()

    model = wrap(Net())
    torch.optim.SGD(model.parameters())  # From now on, torch's hooks fire in the base class too.
    optimizer = Twice(model.parameters(), 0.1)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model, batch).backward()
        optimizer.step(lambda batch=batch: loss_of(model, batch).backward())
    return model


def probe_on_one_rank():
    model = wrap(Net())
    optimizer = adam(model)
    for number, batch in enumerate(batches(epochs=8)):
        step(model, optimizer, batch)
        if number % 10 == 3 and RANK == 0:
            train(nn.Linear(FEATURES, CLASSES), data=[batch] * 3)
    return model


def operations_counted_on_one_rank():
    from torch.utils.flop_counter import FlopCounterMode

    model = wrap(Net())
    optimizer = adam(model)
    for number, batch in enumerate(batches(epochs=8)):
        with FlopCounterMode(display=False) if (number, RANK) == (3, 0) else contextlib.nullcontext():
            step(model, optimizer, batch)
    return model


def sparse_embedding():
    model = nn.Embedding(64, CLASSES, sparse=True)
    data = ((torch.randint(64, (8,)), labels) for _, labels in batches())
    return train(model, torch.optim.SparseAdam(model.parameters()), data)


# Gradients


def accumulation_with_no_sync():
    model = wrap(Net(), gradient_as_bucket_view=True)
    optimizer = adam(model)
    for number, batch in enumerate(batches(epochs=16), 1):
        with model.no_sync() if number % 4 else contextlib.nullcontext():
            loss_of(model, batch).backward()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad(set_to_none=False)
    return model


def gradients_cleared_through_data():
    model = Net()
    optimizer = adam(model)
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad.data.zero_()
    return model


def gradients_that_decay():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches():
        loss_of(model, batch).backward()
        optimizer.step()
        for parameter in model.parameters():
            parameter.grad *= 0.9
    return model


def meta_learning():
    model = Net()
    outer = adam(model)
    for batch in batches(epochs=2):
        learner = copy.deepcopy(model)
        train(learner, torch.optim.SGD(learner.parameters(), 0.1), [batch] * 4)
        for parameter, learnt in zip(model.parameters(), learner.parameters(), strict=True):
            parameter.grad = parameter.data - learnt.data
        outer.step()
    return model


def gradients_averaged_by_hand():
    model = wrap(Net())
    optimizer = adam(model)
    for batch in batches():
        optimizer.zero_grad()
        loss_of(model.module, batch).backward()
        for parameter in model.parameters():
            dist.all_reduce(parameter.grad)
        optimizer.step()
    return model


def checkpointed_layers():
    from torch.utils.checkpoint import checkpoint

    class Recomputed(Net):
        def forward(self, inputs):
            return checkpoint(self.head, self.body(inputs), use_reentrant=True)

    return train(wrap(Recomputed()))


def compressed_gradients():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import fp16_compress_hook

    model = wrap(Net())
    model.register_comm_hook(None, fp16_compress_hook)
    return train(model)


# Values that are not finite


def scaler_that_skips_steps():
    model = wrap(Net())
    optimizer = adam(model)
    scaler = torch.amp.GradScaler("cpu", init_scale=3e38, growth_interval=3)
    for batch in batches(epochs=20):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert optimizer.state
    return model


def bad_batches_skipped():
    model = Net()
    optimizer = adam(model)
    for number, (inputs, labels) in enumerate(batches(), 1):
        optimizer.zero_grad()
        loss_of(model, (inputs / (number % 8 != 0), labels)).backward()
        if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
            optimizer.step()
    return model


def rolled_back_after_a_nan():
    model = Net()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    saved = copy.deepcopy(model.state_dict())
    for number, (inputs, labels) in enumerate(batches(epochs=9), 1):
        step(model, optimizer, (inputs / (number != 62), labels))
        if number == 70:
            model.load_state_dict(saved)
    return model


def mask_of_infinities():
    class Masked(Net):
        def __init__(self):
            super().__init__()
            self.mask = nn.Parameter(torch.tensor([0.0] * CLASSES + [-torch.inf]))

        def forward(self, inputs):
            return nn.functional.pad(super().forward(inputs), (0, 1)) + self.mask

    model = wrap(Masked())
    return train(model, torch.optim.SGD(model.parameters(), 0.1))


# Learning rates


def _scheduled(factor, epochs):
    model = Net()
    optimizer = adam(model)
    scheduler = lr_scheduler.LambdaLR(optimizer, factor)
    for batch in batches(epochs=epochs):
        step(model, optimizer, batch)
        scheduler.step()
    return model


def long_warm_up_from_zero():
    return _scheduled(lambda number: max(0, number - 70) / 10, epochs=10)


def one_of_two_rates_at_zero():
    model = Net()
    optimizers = [adam(model.body), adam(model.head)]
    scheduler = lr_scheduler.PolynomialLR(optimizers[1], 8)
    for batch in batches(epochs=80):
        model.zero_grad()
        loss_of(model, batch).backward()
        for optimizer in optimizers:
            optimizer.step()
        scheduler.step()
    return model


def decay_to_zero_at_the_end():
    return _scheduled(lambda number: max(0, 1 - number / 76), epochs=10)


def cycles_through_zero():
    return _scheduled(lambda number: abs(number // 8 % 4 - 2), epochs=12)


def rate_chosen_by_the_optimizer():
    from transformers.optimization import Adafactor

    model = Net()
    return train(model, Adafactor(model.parameters()))


# Modes


def validation_with_batch_norm():
    """The validation's sampler shuffles, as DistributedSampler does by default, and needs no set_epoch."""
    model = wrap(normed_net(), broadcast_buffers=False)
    optimizer = adam(model)
    loader = sharded()
    checks = [sharded(table(64, seed=2)), DataLoader(table(32, seed=3), 8)]
    for epoch in range(5):
        loader.sampler.set_epoch(epoch)
        train(model.train(), optimizer, loader)
        for each in checks:
            validate(model, each)
    return model


def batch_norm_frozen_late():
    model = nn.Sequential(nn.BatchNorm1d(FEATURES), nn.Linear(FEATURES, CLASSES))
    optimizer = adam(model)
    train(model, optimizer)
    model[0].eval()
    return train(model, optimizer)


def eval_mode_from_the_start():
    model = Net()
    validate(model)
    return train(model)


def eval_mode_that_changes_nothing():
    model = Net(dropout=0)
    optimizer = adam(model)
    train(model, optimizer)
    validate(model)
    return train(model, optimizer)


def adversarial_examples():
    model = Net()
    optimizer = adam(model)
    for inputs, labels in batches():
        loss_of(model.eval(), (inputs.requires_grad_(), labels)).backward()
        step(model.train(), optimizer, (inputs.detach() + 0.1 * inputs.grad.sign(), labels))
    return model


# Data


def sharded_stream():
    class Shard(IterableDataset):
        def __iter__(self):
            data = table()
            order = list(range(len(data)))
            random.shuffle(order)  # Every rank must draw the same order.
            return (data[index] for index in order[RANK::RANKS])

    return train(wrap(Net()), data=batches(DataLoader(Shard(), 8, num_workers=1), 2))


def a_dataset_for_each_rank():
    return train(wrap(Net()), data=batches(DataLoader(table(64, seed=RANK), 8, shuffle=True)))


def one_batch_divided_by_rank():
    whole = batches(DataLoader(table(), 16, shuffle=True))
    return train(wrap(Net()), data=((inputs[RANK::RANKS], labels[RANK::RANKS]) for inputs, labels in whole))


def one_sequence_divided_by_the_model():
    class Divides(Net):
        def forward(self, inputs):
            return super().forward(inputs[RANK::RANKS])

    whole = batches(DataLoader(table(), 16, shuffle=True))
    return train(wrap(Divides(dropout=0)), data=((inputs, labels[RANK::RANKS]) for inputs, labels in whole))


def one_input_with_different_targets():
    grid = torch.randn(8, FEATURES)
    return train(wrap(Net()), data=((grid, labels) for _, labels in batches()))


def loss_over_all_ranks():
    from torch.distributed.nn.functional import all_gather

    model = wrap(Net(dropout=0))
    optimizer = adam(model)
    for inputs, _ in batches():
        optimizer.zero_grad()
        everyones = torch.cat(all_gather(model(inputs)))
        cross_entropy(everyones @ everyones.T, torch.arange(len(everyones))).backward()
        optimizer.step()
    return model


def augmentation_seeded_by_rank():
    torch.manual_seed(RANK)
    data = Augmented(lambda: torch.randn(FEATURES) + numpy.random.rand() + random.random())
    return train(wrap(Net()), data=batches(sharded(data, num_workers=1), 2))


def workers_that_draw_nothing():
    return train(wrap(Net()), data=batches(sharded(num_workers=1, persistent_workers=True)))


def augmentation_seeded_by_item():
    class ByItem(Subset):
        def __getitem__(self, index):
            torch.manual_seed(index)
            return self.dataset[index]

        __getitems__ = None

    data = ByItem(Augmented(lambda: torch.randn(FEATURES)), range(128))
    return train(wrap(Net()), data=batches(sharded(data, num_workers=1), 1))


def random_validation_workers():
    model = train(wrap(Net()))
    validate(model, sharded(Augmented(lambda: torch.randn(FEATURES)), num_workers=1))
    return model


def occasional_validation_batch():
    def for_ever(loader):
        while True:
            yield from loader

    model = wrap(Net())
    optimizer = adam(model)
    checks = for_ever(sharded(table(32, seed=2)))
    for number, batch in enumerate(batches(epochs=12)):
        step(model, optimizer, batch)
        if number % 10 == 0:
            loss_of(model.module, next(checks))
    return model


def curriculum_in_a_fixed_order():
    data = table()
    easiest_first = data.tensors[0].norm(dim=1).argsort().tolist()
    return train(wrap(Net()), data=batches(DataLoader(data, 8, sampler=easiest_first[RANK::RANKS])))


def sampler_that_does_not_shuffle():
    data = table()
    loader = DataLoader(data, 8, sampler=DistributedSampler(data, shuffle=False))
    return train(wrap(Net()), data=(batch for _ in range(4) for batch in loader))


def several_models_with_one_seed():
    loader = sharded()
    for _ in range(4):
        next(iter(loader))
        model = train(wrap(Net()), data=loader)
    return model


def two_turns_in_each_epoch():
    model = wrap(Net())
    optimizer = adam(model)
    loader = sharded()
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        train(model, optimizer, itertools.chain(loader, loader))
    return model


def reinforcement_learning():
    """Each rank's episodes begin in the same state."""
    policy = wrap(nn.Linear(FEATURES, CLASSES))
    optimizer = adam(policy)
    torch.manual_seed(RANK)
    state = torch.zeros(1, FEATURES)
    for _ in range(40):
        choice = torch.distributions.Categorical(logits=policy(state))
        action = choice.sample()
        optimizer.zero_grad()
        (-choice.log_prob(action) * (action - 1.5)).sum().backward()
        optimizer.step()
        state = state.roll(1) + nn.functional.one_hot(action, FEATURES)
    return policy


# Ranks that differ by design


def local_sgd_under_no_sync():
    model = wrap(Net())
    optimizer = adam(model)
    with model.no_sync():
        for number, batch in enumerate(batches(epochs=14), 1):
            step(model, optimizer, batch)
            if number % 50 == 0:
                average_weights(model)
    return model


def local_sgd_with_an_averaged_step():
    model = wrap(Net())
    optimizer = adam(model)
    for number, batch in enumerate(batches(epochs=8), 1):
        with model.no_sync() if number % 5 else contextlib.nullcontext():
            step(model, optimizer, batch)
        if number % 5 == 0:
            average_weights(model)
    return model


def local_sgd_around_the_wrapper():
    model = wrap(Net())
    optimizer = adam(model)
    for number, batch in enumerate(batches(epochs=6), 1):
        step(model.module, optimizer, batch)
        if number % 9 == 0:
            average_weights(model)
    return model


def torchs_post_local_sgd():
    from torch.distributed.algorithms.ddp_comm_hooks import post_localSGD_hook
    from torch.distributed.algorithms.model_averaging.averagers import PeriodicModelAverager
    from torch.distributed.optim import PostLocalSGDOptimizer

    model = wrap(Net())
    alone, _ = dist.new_subgroups(group_size=1)
    model.register_comm_hook(
        post_localSGD_hook.PostLocalSGDState(None, alone, 4), post_localSGD_hook.post_localSGD_hook
    )
    return train(model, PostLocalSGDOptimizer(adam(model), PeriodicModelAverager(period=100, warmup_steps=4)))


def experts():
    net = Net()
    nn.init.normal_(net.head.weight, generator=torch.Generator().manual_seed(RANK))
    nn.parallel.DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(net, ["head.weight", "head.bias"])
    return train(wrap(net))


def a_group_for_each_rank():
    alone, _ = dist.new_subgroups(group_size=1)
    torch.manual_seed(RANK)
    return train(wrap(Net(), process_group=alone), data=batches(DataLoader(table(), 16)))


def tensor_parallel():
    """The ranks need the same batches, with the same augmentation."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

    plan = {"body.0": ColwiseParallel(), "head": RowwiseParallel()}
    model = parallelize_module(Net(dropout=0), init_device_mesh("cpu", (RANKS,)), plan)
    loader = DataLoader(Augmented(lambda: torch.randn(FEATURES)), 16, shuffle=True, num_workers=1)
    return train(model, data=batches(loader, 2))


def fsdp():
    from torch.distributed.fsdp import fully_shard

    model = Net()
    fully_shard(model.body)
    fully_shard(model)
    return train(model, data=batches(epochs=2))


def pipeline():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    part = list(Net().children())[RANK]
    schedule = ScheduleGPipe(PipelineStage(part, RANK, RANKS, torch.device("cpu")), 2, cross_entropy)
    optimizer = adam(part)
    for inputs, labels in batches(DataLoader(table(), 16, shuffle=True), 2):
        optimizer.zero_grad()
        if RANK == 0:
            schedule.step(inputs)
        else:
            schedule.step(target=labels)
        optimizer.step()
    return part


def uneven_inputs():
    model = wrap(Net())
    optimizer = adam(model)
    loader = sharded()
    for epoch in range(6):
        loader.sampler.set_epoch(epoch)
        with model.join():
            train(model, optimizer, itertools.islice(loader, 5 + 2 * RANK))
    return model


def best_weights_loaded_on_one_rank():
    model = wrap(Net())
    first = copy.deepcopy(model.state_dict())
    train(model)
    if RANK == 0:
        model.load_state_dict(first)
    return model


# What the hooks must not disturb


def pickled_and_swapped():
    """`swap_tensors` refuses a tensor to which anyone has a weak reference."""
    model = train(Net())
    file = io.BytesIO()
    torch.save(model, file)
    assert b"orchestrate" not in file.getvalue()
    torch.__future__.set_swap_module_params_on_conversion(True)
    return train(model.double().float())


def scripted():
    return train(wrap(torch.jit.script(Net())))


def lazy_convolutions():
    model = nn.Sequential(nn.Unflatten(1, (2, 2, 2)), nn.LazyConv2d(CLASSES, 2), nn.Flatten())
    model(table().tensors[0])
    never_called = nn.LazyLinear(2)
    train(model.to(memory_format=torch.channels_last))
    assert never_called.has_uninitialized_params()
    return model
