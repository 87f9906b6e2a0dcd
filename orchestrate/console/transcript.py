"""A job's output as one text, for the API."""

from orchestrate.console.screen import Screen
from orchestrate.console.stream import AttemptStream, Choice, Replay
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused


class _Collector(Screen):
    """Keeps the job's own lines, and drops the launcher's."""

    def __init__(self, only: str | None) -> None:
        super().__init__()
        self.is_terminal = False
        self.texts: list[str] = []
        self._only = only

    def lines(self, stream: str, label: str, rank: int, text: str) -> None:
        if self._only is None:
            self.texts += [f"[{label}] {line}\n" for line in text[:-1].split("\n")]
        elif self._only in (label, label.rpartition(".")[0]):
            self.texts += [f"{line}\n" for line in text[:-1].split("\n")]

    def say(self, text: str, alarm: bool = False) -> None:
        return


def of(run: RunFolder, number: int, rank: int | None, service: str | None, tail: int | None) -> str:
    """Return the lines of all attempts, in the order of time."""
    if number not in run.job_numbers():  # The job is one of a stage that has not started.
        return ""
    if rank is not None and service is not None:
        raise Refused("give only one of rank= and service=.")
    job = run.job(number)
    choice = Choice.checked([job], None if rank is None else [rank], None if service is None else [service])
    collector = _Collector(service if rank is None else f"rank {rank}")
    for folder in run.attempts_of(job):
        attempt = folder.read()
        if attempt:
            stream = AttemptStream(folder, attempt.ranks, job, "", "", choice, collector)
            stream.show_past(Replay(), None, has_ended=True)
    lines = collector.texts
    return "".join(lines if tail is None else lines[max(0, len(lines) - tail) :])
