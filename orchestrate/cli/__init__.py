"""The command: flags, verbs and experiment files. Nothing here imports torch."""
