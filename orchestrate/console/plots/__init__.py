"""`plot`. `curves` and `sweeps` work out what to draw, and `figure` draws it. Importing these imports numpy."""
