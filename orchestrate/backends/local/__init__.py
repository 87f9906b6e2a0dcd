"""The local backend: a queue that hands out GPUs, and forks jobs from itself, with torch imported."""
