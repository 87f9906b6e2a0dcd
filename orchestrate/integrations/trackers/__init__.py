"""Gives each job one run in W&B or MLflow, across its attempts. No module here imports torch."""
