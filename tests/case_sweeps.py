"""One launch sweeps over the cases of many tests. Cases that are left out of this session are not launched."""

import pytest


def marked(cases, long):
    """Return the parameters of a test, of which those in `long` are left out of CI."""
    return [pytest.param(case, marks=[pytest.mark.long] if case in long else []) for case in cases]


def selected(request, cases):
    """Return the cases that some selected test of the requesting module has as its `case`."""
    items = [item for item in request.session.items if item.path == request.path and hasattr(item, "callspec")]
    wanted = {item.callspec.params.get("case") for item in items}
    return [case for case in cases if case in wanted]
