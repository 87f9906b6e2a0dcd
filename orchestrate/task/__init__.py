"""What runs a job, the same on every backend: its supervisor, a guard for each task, and the ranks."""
