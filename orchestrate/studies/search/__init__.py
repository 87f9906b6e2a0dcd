"""`--search`: its sweeper, the loop that keeps its slots full, and its Optuna study."""
