"""A learner that trains a policy on the episodes which actors push to Redis. Both of those are services.

Needs `redis-server` on the path, and `pip install redis`.

python launch.py -l -n 2 --app examples/actors/learner.py
"""

import common
import hydra
import torch
import torch.distributed as dist

import orchestrate

DISCOUNT = 0.99
CLIP = 0.2


def loss_of(policy, episodes, device):
    """PPO's clipped loss, as the actors have played with slightly older weights. Each step has a reward of 1."""
    batch = {key: torch.cat([episode[key] for episode in episodes]).to(device) for key in episodes[0]}
    steps_left = torch.cat([torch.arange(len(episode["actions"]), 0, -1) for episode in episodes]).to(device)
    returns = (1 - DISCOUNT**steps_left) / (1 - DISCOUNT)
    advantages = (returns - returns.mean()) / returns.std()
    chances = policy(batch["states"]).softmax(1).gather(1, batch["actions"][:, None])[:, 0]
    ratios = chances / batch["chances"]
    return -torch.minimum(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()


@hydra.main(config_path=".", config_name="config", version_base=None)
def main(cfg):
    me = orchestrate.init()
    store = common.connect(cfg.redis)
    torch.manual_seed(0)
    policy = torch.nn.parallel.DistributedDataParallel(common.new_policy().to(me.device))
    optimizer = torch.optim.Adam(policy.parameters(), cfg.lr)
    checkpoints = orchestrate.Checkpoints(policy=policy, optimizer=optimizer)

    mean_length = None
    for update in range(checkpoints.load() + 1, cfg.updates + 1):
        if me.rank == 0:  # After a preemption Redis is new and empty, so this comes first.
            store.set(common.WEIGHTS, common.dumps(policy.module.state_dict()))
        episodes = [common.loads(store.blpop(common.EPISODES)[1]) for _ in range(cfg.episodes)]
        optimizer.zero_grad()
        loss_of(policy, episodes, me.device).backward()
        optimizer.step()

        steps = torch.tensor(sum(len(episode["actions"]) for episode in episodes), device=me.device)
        dist.all_reduce(steps)
        mean_length = steps.item() / (cfg.episodes * me.world_size)
        orchestrate.log(step=update, episode_length=mean_length)
        if me.rank == 0 and update % 10 == 0:
            print(f"update {update}: the pole stays up for {mean_length:.0f} steps")
        if orchestrate.should_stop() and update < cfg.updates:
            checkpoints.save(update)
            return None
    checkpoints.save(cfg.updates)
    return mean_length


if __name__ == "__main__":
    main()
