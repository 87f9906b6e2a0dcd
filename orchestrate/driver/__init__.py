"""The driver: the one process of a run that outlives its command. `loop.py` runs its steps."""
