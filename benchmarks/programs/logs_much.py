import random

import orchestrate

for step in range(1_000_000):
    orchestrate.log(step=step, loss=random.random())
