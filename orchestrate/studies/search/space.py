"""A search's space: Hydra's sweeps as Optuna's distributions."""

from collections.abc import Mapping
from decimal import Decimal
from typing import Any

from hydra.core.override_parser.types import IntervalSweep, Override, RangeSweep
from optuna.distributions import BaseDistribution, CategoricalDistribution, FloatDistribution, IntDistribution

from orchestrate.launch import compose
from orchestrate.launch.hydra import hydra_hooks
from orchestrate.util.configs import key_of
from orchestrate.util.errors import Refused
from orchestrate.util.words import did_you_mean

_MOST_CORNERS = 20
_LARGEST = 1e150  # The sampler squares its values.


class Space:
    def __init__(self, overrides: list[Override]) -> None:
        self._overrides = {key_of(each.get_key_element()): each for each in overrides}
        self.distributions = {k: _distribution(each) for k, each in self._overrides.items() if each.is_sweep_override()}
        if not self.distributions:
            raise Refused("--search has nothing to vary. Give a space, such as 'lr=tag(log,interval(1e-4,1))'.")

    def point(self, values: Mapping[str, Any]) -> list[str]:
        """Return a job's overrides, with these values for the keys that vary."""
        return [
            f"{override.get_key_element()}={values[key]}" if key in values else hydra_hooks.expand([override])[0][0]
            for key, override in self._overrides.items()
        ]

    def corners(self) -> list[list[str]]:
        """Return a few points that have every bound and every choice among them, to find a typo before any trial."""
        ends: dict[str, Any] = {
            key: each.choices if isinstance(each, CategoricalDistribution) else (each.low, each.high)  # type: ignore[attr-defined]
            for key, each in self.distributions.items()
        }
        count = min(_MOST_CORNERS, max(map(len, ends.values())))
        return [self.point({key: each[i % len(each)] for key, each in ends.items()}) for i in range(count)]


def _distribution(override: Override) -> BaseDistribution:
    value: Any = override.value()
    is_numeric = isinstance(value, IntervalSweep | RangeSweep)
    tags: set[str] = getattr(value, "tags", set())  # A glob has none.
    if unknown := sorted(tags - {"log"}):
        hint = did_you_mean(unknown[0], ["log"])
        raise Refused(f"'{override.input_line}' has the tag '{unknown[0]}'.{hint} A search knows only tag(log,...).")
    if tags and not is_numeric:
        raise Refused(f"'{override.input_line}' is a list, which has no scale. Leave out tag(log,...).")
    if isinstance(value, IntervalSweep) and not all(abs(end or 0) < _LARGEST for end in (value.start, value.end)):
        raise Refused(f"'{override.input_line}' cannot be searched. Give it finite bounds, below {_LARGEST:g}.")
    if not isinstance(value, IntervalSweep) and not compose.count_of(override):
        raise Refused(f"'{override.input_line}' has no values. Give it at least one.")
    if not is_numeric:
        return CategoricalDistribution(list(dict.fromkeys(map(str, override.sweep_string_iterator()))))
    try:
        return _numbers(override, value, "log" in tags)
    except ValueError as error:
        raise Refused(f"'{override.input_line}' cannot be searched: {error}") from None
    except ArithmeticError:
        raise Refused(f"'{override.input_line}' has too many values. Give it as an interval.") from None


def _numbers(override: Override, value: Any, is_log: bool) -> BaseDistribution:
    if isinstance(value, IntervalSweep):
        kind: Any = (
            IntDistribution if isinstance(value.start, int) and isinstance(value.end, int) else FloatDistribution
        )
        return kind(value.start, value.end, log=is_log)  # type: ignore[no-any-return]
    start, step = Decimal(str(value.start)), Decimal(str(value.step))  # A sum of floats would miss the last value.
    low, high = sorted((start, start + (compose.count_of(override) - 1) * step))  # Hydra's range leaves its end out.
    if isinstance(value.start, int) and isinstance(value.step, int):
        return IntDistribution(int(low), int(high), log=is_log, step=abs(value.step))
    return FloatDistribution(float(low), float(high), log=is_log, step=abs(value.step))
