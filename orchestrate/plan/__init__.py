"""Before anything starts: compose and check every job, settle its resources, snapshot the code."""
