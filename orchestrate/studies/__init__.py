"""Launches that build on earlier runs (`--into`, `--from`, `--each`), and `--search`."""
