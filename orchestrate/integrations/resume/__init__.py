"""The exact resume of a framework's training run, whichever the framework. Start with `training_run.py`."""
