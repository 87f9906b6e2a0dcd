"""Saves, restores and checks what live objects hold, which a `state_dict()` often leaves out.

`walk.py` lists the values that can be reached from some roots, `tracker.py` decides which of them must come back, and
`restore.py` puts those into the next attempt's objects.
"""
