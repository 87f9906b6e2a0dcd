"""Time, as a loop that waits sees it. A test gives such a loop a clock of its own, on which an hour takes no time."""

import math
import threading
import time
from collections.abc import Callable


class Clock:
    def now(self) -> float:
        return time.monotonic()

    def sleep(self, seconds: float) -> None:
        time.sleep(seconds)

    def repeat(self, action: Callable[[], None], pause_s: float, until: threading.Event) -> None:
        """Call `action` after each pause, in the background."""

        def keep_calling() -> None:
            while not until.wait(pause_s):
                action()

        threading.Thread(target=keep_calling, daemon=True).start()


REAL_TIME = Clock()


class Backoff:
    """The pauses of a loop that polls. They grow with the time waited, as a moment then matters less."""

    def __init__(self, longest_s: float, shortest_s: float = 0.1, share: float = 0.1, clock: Clock = REAL_TIME) -> None:
        """Each pause is `shortest_s` plus a `share` of the time waited, up to `longest_s`, which may be changed."""
        self.longest_s = longest_s
        self._shortest_s = shortest_s
        self._share = share
        self._clock = clock
        self._began = self._polled = clock.now()

    def waited_s(self) -> float:
        return self._clock.now() - self._began

    def pause_s(self) -> float:
        return min(self._shortest_s + self._share * self.waited_s(), self.longest_s)

    def sleep(self, at_most_s: float = math.inf) -> None:
        self._clock.sleep(max(0, min(self.pause_s(), at_most_s)))

    def is_due(self) -> bool:
        """For a loop that sleeps by itself: return whether a pause has passed since `note_poll`."""
        return self._clock.now() - self._polled >= self.pause_s()

    def note_poll(self) -> None:
        self._polled = self._clock.now()

    def reset(self) -> None:
        """Begin with short pauses again, because something has happened."""
        self._began = self._clock.now()
