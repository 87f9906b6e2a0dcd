"""What this rank has done so far: noted by the hooks and the training kit, read by the probe."""

from dataclasses import dataclass, field
from typing import Any


@dataclass
class Activity:
    joins: int = 0  # It counts the calls of init_process_group.
    fetching: Any = None  # This is the loader's iterator, while the program waits for a batch.
    passes: int = 0
    batches: int = 0
    replaced_workers: int = 0
    logged: int = 0
    printed: int = 0  # The main thread has written this often.
    was_warned: bool = False  # A request to save came before the program listened.
    asks_to_stop: bool = False
    told_to_stop: bool = False
    warnings: set[str] = field(default_factory=set)  # They go into the verdict.


activity = Activity()
