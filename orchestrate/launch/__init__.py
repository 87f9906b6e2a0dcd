"""A launch: request, compose, check, snapshot, submit. `pipeline.py` has them in that order."""
