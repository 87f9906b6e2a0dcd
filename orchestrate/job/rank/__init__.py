"""The rank is the process that runs the user's program."""
