"""The training kit behind `import orchestrate`, and the built-in task that uses it."""
