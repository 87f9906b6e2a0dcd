"""Runs in the rank: lets Lightning and Hugging Face programs save at a stop, and takes their metrics."""
