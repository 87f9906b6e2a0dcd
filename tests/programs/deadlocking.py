"""A dataset for the built-in task whose worker deadlocks once in each attempt, in mid-epoch."""

import os
import threading
from pathlib import Path

from orchestrate.reference.data import digits

HELD = threading.Lock()
HELD.acquire()


class Digits:
    def __init__(self, train, shift):
        self.images = digits(train, shift)
        self.marker = Path(f"deadlocked-{os.getpid()}")

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        if index == 700 and not self.marker.exists():
            self.marker.touch()
            HELD.acquire()
        return self.images[index]
