"""The training checks, which find jobs that run well and learn the wrong thing. docs/concepts/checks.md describes them.

1. Hooks in each rank (`rank/hooks.py`) pass optimizer steps, backward passes and batches to the checks beside them.
2. A check appends what it has seen to a file on the rank's node (`reports.py`), and the guard sends that on.
3. The supervisor compares the ranks' reports, and writes the findings (`supervisor/monitor.py`).

A check only reads. It writes to no tensor, draws no random number, holds no object of the program's, and calls no
collective. Where it cannot tell a mistake from a design, it says nothing.
"""
