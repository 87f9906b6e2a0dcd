"""Runs in the supervisor: makes findings of the ranks' reports. Nothing here imports torch."""
