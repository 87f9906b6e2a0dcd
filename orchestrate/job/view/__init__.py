"""Shows a Python process the project's code and configs as they were at the launch, under their usual paths.

The rank runs this package, and so does every Python that the job starts, through `site/sitecustomize.py`. Such a Python
may be as old as 3.8, and may lack Orchestrate. So nothing here imports more than Python's own start has loaded.
"""
