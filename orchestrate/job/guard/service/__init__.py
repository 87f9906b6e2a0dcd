"""The guard of a service, which is a command that runs beside the ranks."""
