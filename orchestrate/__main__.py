"""`python -m orchestrate` is the `orchestrate` command."""

from orchestrate.cli.main import main

main()
