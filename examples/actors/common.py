"""What the actors and the learner share: the policy, and how they talk through Redis."""

import io
import os

import redis
import torch

WEIGHTS = "weights"
EPISODES = "episodes"


def new_policy():
    return torch.nn.Sequential(torch.nn.Linear(4, 32), torch.nn.Tanh(), torch.nn.Linear(32, 2))


def connect(address):
    return redis.Redis.from_url(
        f"redis://{address}", password=os.environ.get("ORCHESTRATE_SECRET"), socket_timeout=None
    )


def dumps(tensors):
    buffer = io.BytesIO()
    torch.save(tensors, buffer)
    return buffer.getvalue()


def loads(data):
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)
