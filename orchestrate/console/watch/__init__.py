"""`watch`. A `board` reads the runs in the background, `layout` makes lines of that, and `app` has the terminal."""
