"""A dataset for the built-in task that lists what it loads, and waits at one batch while a file is missing."""

import os
import time

from orchestrate.reference.data import digits


class Digits:
    def __init__(self, train, shift, gate):
        self.images, self.gate, self.loads = digits(train, shift), gate, 0
        self.targets = self.images.targets

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        self.loads += 1
        if self.loads > self.gate and "go" not in os.listdir():
            print("at the gate")
            time.sleep(0.01)  # slowly on, so that a signal finds the job in mid-epoch
        with open(f"loaded-{os.environ['WORLD_SIZE']}", "a") as file:
            file.write(f"{index}\n")
        return self.images[index]
