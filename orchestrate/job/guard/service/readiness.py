"""Runs in a service's guard: the tests of `ready=http:/PATH` and `ready=log:PATTERN`."""

import http.client
import re
import signal
import threading
from pathlib import Path

from orchestrate.runs import files

_ANSWER_S = 30
_LONGEST_LINE = 1 << 16
_COLOUR = re.compile(r"\x1b\[[0-9;]*m")


class HttpTest:
    """Asks in a thread, as a server that is loading its model may accept a request and leave it unanswered."""

    def __init__(self, host: str, port: int, path: str) -> None:
        self._host = host
        self._port = port
        self._path = path
        self._thread: threading.Thread | None = None
        self._has_passed = False
        self.answer = "has no answer"

    def has_passed(self) -> bool:
        """Call this only while the service itself has the port."""
        if not (self._has_passed or (self._thread and self._thread.is_alive())):
            self._thread = threading.Thread(target=self._ask, daemon=True)
            self._thread.start()
            self._thread.join(0.05)
        return self._has_passed

    def _ask(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        connection = http.client.HTTPConnection(self._host, self._port, timeout=_ANSWER_S)
        try:
            connection.request("GET", self._path)
            response = connection.getresponse()
            self.answer = f"gives status {response.status}"
            self._has_passed = response.status < http.HTTPStatus.BAD_REQUEST
            response.read(_LONGEST_LINE)  # A server whose answer is left unread logs a broken pipe.
        except (OSError, http.client.HTTPException) as error:
            self.answer = f"fails with {type(error).__name__}"
        finally:
            connection.close()


class LogTest:
    def __init__(self, log: Path, pattern: str) -> None:
        self._log = log
        self._pattern = re.compile(pattern)
        self._offset = 0
        self._unfinished = b""

    def has_passed(self) -> bool:
        """A line counts before its end is written, as a prompt may have none."""
        data = files.read_bytes(self._log, self._offset)
        self._offset += len(data)
        lines = re.split(rb"[\r\n]", self._unfinished + data)
        self._unfinished = lines[-1][-_LONGEST_LINE:]
        return any(self._pattern.search(_COLOUR.sub("", line.decode(errors="replace"))) for line in lines if line)
