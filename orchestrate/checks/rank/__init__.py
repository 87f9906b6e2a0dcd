"""Runs in the rank, once the program has imported torch: the hooks, and a module for each check."""
