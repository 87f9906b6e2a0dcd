"""DataLoader workers that start from a clean process, yet see what a forked worker would."""
