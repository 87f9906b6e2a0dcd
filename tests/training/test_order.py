import random

import pytest

from orchestrate.training import order


@pytest.mark.parametrize("seed", range(20))
def test_the_steps_deal_an_order_out_fairly(seed):
    rng = random.Random(seed)
    for _ in range(200):
        items = rng.randrange(80)
        batch = rng.randrange(1, 7)
        world = rng.randrange(1, 7)
        even = rng.random() < 0.6
        drop_last = rng.random() < 0.2
        steps = list(order.steps(range(items), batch, world, even, drop_last))
        taken = [item for step in steps for item in step]
        assert taken == list(range(len(taken)))
        if drop_last:
            assert len(taken) == items - items % (batch * world)
        elif not even or (batch > 1 and items >= world):
            assert len(taken) == items
        else:
            assert items - len(taken) < world
        for rank in range(world):
            mine = [part for step in steps if (part := step[rank::world])]
            assert len(mine) == order.count_steps(items, batch, rank, world, even, drop_last)
            assert all(len(part) <= batch for part in mine)
            assert len(mine) == len(steps) or not even
