"""Runs in the guard: sees to it that a job never computes with code or configs that have changed since its launch."""
