"""Actors: each balances a pole on a cart with the learner's latest policy, and pushes its episodes to Redis."""

import argparse
import math
import time

import common
import torch

LONGEST_EPISODE = 200
LONGEST_QUEUE = 16  # Episodes that wait for longer would come from a policy that is too old.


def step(state, action):
    """Push a cart of 1 kg, with a pole of 0.1 kg and 1 m on it, to the left or the right for 20 ms."""
    position, speed, angle, spin = state
    push = ((10 if action else -10) + 0.05 * spin**2 * math.sin(angle)) / 1.1
    torque = (9.8 * math.sin(angle) - math.cos(angle) * push) / (2 / 3 - 0.05 * math.cos(angle) ** 2 / 1.1)
    acceleration = push - 0.05 * torque * math.cos(angle) / 1.1
    return [position + 0.02 * speed, speed + 0.02 * acceleration, angle + 0.02 * spin, spin + 0.02 * torque]


@torch.no_grad()
def play(policy):
    state = (torch.rand(4) / 10 - 0.05).tolist()
    states = []
    actions = []
    chances = []
    while len(states) < LONGEST_EPISODE and abs(state[0]) < 2.4 and abs(state[2]) < 0.21:
        probabilities = policy(torch.tensor(state)).softmax(0)
        action = int(torch.multinomial(probabilities, 1))
        states.append(state)
        actions.append(action)
        chances.append(float(probabilities[action]))
        state = step(state, action)
    return {"states": torch.tensor(states), "actions": torch.tensor(actions), "chances": torch.tensor(chances)}


def act(_, address):
    torch.seed()
    torch.set_num_threads(1)
    store = common.connect(address)
    policy = common.new_policy()
    while True:
        weights = store.get(common.WEIGHTS)
        if weights is None or store.llen(common.EPISODES) >= LONGEST_QUEUE:
            time.sleep(0.02)
            continue
        policy.load_state_dict(common.loads(weights))
        store.rpush(common.EPISODES, common.dumps(play(policy)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--redis", required=True)
    parser.add_argument("--count", type=int, default=2)
    args = parser.parse_args()
    common.connect(args.redis).ping()
    print(f"{args.count} actors are connected to {args.redis}")
    torch.multiprocessing.start_processes(act, (args.redis,), args.count, start_method="fork")  # It fails if one does.
