"""A service that answers each line with who it is. Its first argument, or a request, makes it misbehave.

It binds as the plainest server does, without SO_REUSEADDR, and ends at SIGTERM by a handler of its own.
"""

import json
import os
import signal
import socket
import sys
import time

case = sys.argv[1] if sys.argv[1:] else ""
host = os.environ["HOST"]
port = int(os.environ["PORT"])
VERSION = "as launched"


def end(*_):
    print("asked to end")
    sys.exit(0)


def leave_a_child():
    if not os.fork():
        os.setsid()
        signal.signal(signal.SIGTERM, signal.SIG_IGN if case == "stubborn" else signal.SIG_DFL)
        time.sleep(600)
        os._exit(0)


def serve(listener, connection):
    request = connection.makefile().readline().strip()
    if request.startswith("GET"):
        is_loading = time.monotonic() < began + 1 or case == "unhealthy"
        connection.sendall(b"HTTP/1.0 503 No\r\n\r\n" if is_loading else b"HTTP/1.0 200 OK\r\n\r\n")
    elif request in ("die slowly", "close"):
        listener.close()
        connection.close()
        time.sleep(3 if request == "die slowly" else 600)
        raise RuntimeError("the model is broken")
    elif request == "kill":
        os.kill(os.getpid(), signal.SIGKILL)
    elif request == "exit":
        sys.exit(0)
    elif request == "follow":
        connection.sendall(b"{}\n")
        connection.recv(1)
        time.sleep(0.05)
        raise RuntimeError("my client is gone")
    elif request == "hang":
        time.sleep(600)
    elif request == "compute":
        until = time.monotonic() + 5
        while time.monotonic() < until:
            pass
        connection.sendall(b"{}\n")
    else:
        facts = {"env": dict(os.environ), "argv": sys.argv[1:], "node": socket.gethostname(), "version": VERSION}
        connection.sendall(json.dumps(facts | {"age_s": time.monotonic() - began}).encode() + b"\n")


began = time.monotonic()
print("loading", file=sys.stderr)
if case == "crash":
    raise ImportError("no such model")
if case in ("family", "stubborn"):
    leave_a_child()
if case in ("daemon", "dead_daemon") and os.fork():
    os._exit(0)
if case == "dead_child" and os.fork():
    time.sleep(600)
signal.signal(signal.SIGTERM, end)
with socket.socket() as listener:
    listener.bind(("127.0.0.1" if case == "loopback" else host, port + (case == "other_port")))
    listener.listen(64)
    if case == "log":
        time.sleep(1)
    print("\x1b[32mserving\x1b[0m now", end="" if case == "log" else "\n")
    while True:
        connection = listener.accept()[0]
        serve(listener, connection)
        connection.close()
