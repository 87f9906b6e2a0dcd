"""When and where a job starts, and how it is stopped: on this machine, or through Slurm."""
