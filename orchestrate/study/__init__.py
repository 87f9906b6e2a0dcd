"""The one sequence behind the command, the Python API and the Hydra plugin: plan, submit, follow."""
