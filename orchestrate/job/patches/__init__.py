"""Every use of the internals of torch, submitit and Python, in one module for each."""
