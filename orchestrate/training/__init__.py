"""The helpers that a training program gets from `import orchestrate`."""
