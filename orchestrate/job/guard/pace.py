"""Works out a rate and a time left from the times at which steps were reached. This is pure."""

import math

_MOST_POINTS = 256
_WARM_UP_SHARE = 0.1  # The first steps load, compile and fill caches, so this share of the steps so far is left out.


class Pace:
    def __init__(self) -> None:
        self._points: list[tuple[int, float]] = []  # Steps, which only grow, with their times.

    @property
    def reached_at(self) -> float:
        return self._points[-1][1]

    def add(self, step: int, time: float) -> None:
        """A step that goes back begins another training."""
        if self._points and step < self._points[-1][0]:
            self._points.clear()
        if self._points and step == self._points[-1][0]:
            return
        if len(self._points) >= _MOST_POINTS:
            self._thin()
        self._points.append((step, time))

    def _thin(self) -> None:
        """Keep points that are evenly spread, so that one always lies near the end of the warm-up."""
        gap = 2 * (self._points[-1][0] - self._points[0][0]) / _MOST_POINTS
        kept = self._points[:1]
        for point in self._points:
            if point[0] - kept[-1][0] >= gap:
                kept.append(point)
        self._points = kept

    def steps_per_s(self, total: int | None) -> float | None:
        """The very first step counts only if it is a large part of the whole, as an epoch is."""
        if len(self._points) < 2:
            return None
        first_step = self._points[0][0]
        step, time = self._points[-1]
        taken = step - first_step
        warm = first_step + math.ceil(taken * _WARM_UP_SHARE)
        earlier = [point for point in self._points[:-1] if point[0] >= warm]
        if not earlier and not (total and taken >= (total - first_step) * _WARM_UP_SHARE):
            return None
        start_step, start_time = (earlier or self._points)[0]
        return (step - start_step) / (time - start_time) if time > start_time else None
