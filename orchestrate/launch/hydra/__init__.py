"""Orchestrate's side of Hydra: the launcher's config, and every use of Hydra's internals."""
