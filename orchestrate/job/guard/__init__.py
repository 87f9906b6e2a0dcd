"""The guard is one process for each rank. It sets the environment, passes signals on and records the exit."""
