"""Runs in the rank: lets Lightning and Hugging Face programs save at an interruption, and takes their metrics.

`lightning/` and `hugging_face/` hook into their frameworks, `resume/` has what both share, and `trackers/` has W&B and
MLflow. No module here imports a framework before the program has.
"""
