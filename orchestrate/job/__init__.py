"""What runs where a job runs: its supervisor, a guard for each rank, and the ranks."""
