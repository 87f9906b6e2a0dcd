"""The run folder, its records, and the conclusions drawn from them."""
