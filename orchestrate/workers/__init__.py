"""A DataLoader's workers are forked and watched for deadlocks, or started from the worker server."""
