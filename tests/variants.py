"""Marks the variants of a test that CI leaves to `make test-long`."""

import pytest


def long(*cases):
    """Return cases for `parametrize`. A tuple is one case of several values."""
    return [pytest.param(*_values(case), marks=pytest.mark.long) for case in cases]


def long_but_for(in_ci, cases):
    """Return all the cases. CI runs only those that are `in_ci`."""
    cases = list(cases)
    assert all(case in cases for case in in_ci)
    return [*in_ci, *long(*(case for case in cases if case not in in_ci))]


def _values(case):
    return case if isinstance(case, tuple) else (case,)
