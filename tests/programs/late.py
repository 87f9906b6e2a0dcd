"""Imported only inside the task, after the worker server was forked."""

import threading

LOCK = threading.Lock()
STATE = {"value": 0}


def read(index):
    with LOCK:
        return STATE["value"] + index
