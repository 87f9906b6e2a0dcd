"""Warm starts: the imports of large libraries are made once, and ranks are forked with them.

A program's *opening* is what it runs before it first does anything that could matter to an import, or that is seen
outside its process. A scout runs the opening to learn which libraries it imports, and in which state (`scout.py`). The
queue or keeper makes those imports (`template.py`). Each rank runs the opening again by itself, and is handed the
modules if it asks for them in that same state (`opening.py`). Otherwise it starts anew, and nothing has happened twice.
"""
