"""The training checks on a GPU. The first argument names the case. Without a GPU, all but `captured` run on the CPU."""

import sys

import torch
import torch.distributed as dist
from training_parts import RANK, Net, adam, batches, checksum, loss_of, step, train, wrap

import orchestrate

device = orchestrate.init().device
torch.manual_seed(0)


def on_device(epochs):
    return [(inputs.to(device), labels.to(device)) for inputs, labels in batches(epochs=epochs)]


def bad_batch():
    data = on_device(epochs=4)
    if dist.get_world_size() - 1 == RANK:
        data[10][0].fill_(torch.nan)
    return train(wrap(Net().to(device)), data=data)


def no_zero_grad():
    model = Net().to(device)
    optimizer = adam(model)
    for batch in on_device(epochs=1):
        loss_of(model, batch).backward()
        optimizer.step()
    return model


def bypassed():
    model = wrap(Net().to(device))
    return train(model.module, adam(model), on_device(epochs=4))


def same_data():
    data = on_device(epochs=1)
    for inputs, labels in data:
        dist.broadcast(inputs, 0)
        dist.broadcast(labels, 0)
    return train(wrap(Net().to(device)), data=data)


def scaled():
    model = wrap(Net().to(device))
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    scaler = torch.amp.GradScaler(device.type, init_scale=2.0**40)
    for batch in on_device(epochs=12):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.float16):
            loss = loss_of(model, batch)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    return model


def never_waits():
    """Between the samples at steps 256 and 512, any wait for the GPU raises, and so ends a check with a warning."""
    model = Net().to(device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for number, batch in enumerate(on_device(epochs=64), 1):
        if device.type == "cuda":
            torch.cuda.set_sync_debug_mode("error" if 260 < number < 500 else "default")
        step(model, optimizer, batch)
    return model


def captured():
    """The step that is captured is the fourth, which would be sampled."""
    model = Net(dropout=0).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), capturable=True)
    batch = on_device(epochs=1)[0]
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        train(model, optimizer, [batch] * 3)
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step(model, optimizer, batch)
    for _ in range(20):
        graph.replay()
    return model


print("checksum", checksum(globals()[sys.argv[1]]()))
