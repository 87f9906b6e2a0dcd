"""A DataLoader's workers: forked and watched for deadlocks, or started from the worker server."""
