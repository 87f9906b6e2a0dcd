"""`python launch.py -l` runs on this machine, `-g` on Slurm. See `python launch.py --help`."""

from orchestrate.cli.main import main

if __name__ == "__main__":
    main()
