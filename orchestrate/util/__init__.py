"""Plumbing that knows nothing of runs or jobs: processes, Linux calls, errors and wording."""
