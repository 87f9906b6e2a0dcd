"""The command: flags, subcommands and experiment files. Nothing here imports torch."""
