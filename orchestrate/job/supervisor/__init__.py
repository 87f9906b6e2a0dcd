"""The supervisor is one process for each job. It serves the store, reports stalls, judges and restarts."""
