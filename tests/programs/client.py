"""What a rank needs to call server.py."""

import json
import socket


def connect(address, request="who"):
    host, port = address.split(":")
    connection = socket.create_connection((host, int(port)))
    connection.sendall(request.encode() + b"\n")
    return connection


def ask(address, request="who"):
    with connect(address, request) as connection:
        return json.loads(connection.makefile().readline() or "null")
