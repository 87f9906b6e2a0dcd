"""submitit's Job, on the records of a run folder. A sweeper gets its results through it, as from the stock launcher."""

import pickle
from typing import Any

import submitit
from submitit.core.utils import FailedJobError, UncompletedJobError

from orchestrate.backends import control
from orchestrate.runs import files, status
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import State, Verdict
from orchestrate.runs.status import JobStatus


class QueuedJob(submitit.Job[Any]):
    """The folder is the run's, and the id is the job's number. The result and the output are rank 0's."""

    def _status(self) -> JobStatus:
        return control.survey(RunFolder(self.paths.folder), [int(self.job_id)])[0]

    @property
    def state(self) -> str:
        return self._status().state.name

    def done(self, force_check: bool = False) -> bool:
        return not self._status().state.live

    def cancel(self, check: bool = True) -> None:
        control.cancel(RunFolder(self.paths.folder), [self._status()])

    def exception(self) -> FailedJobError | UncompletedJobError | None:
        verdict = self._verdict()
        if verdict.failure:
            return FailedJobError(f"{verdict.failure.message}\n{verdict.detail}")
        return None if verdict.state is State.COMPLETED else UncompletedJobError(verdict.note)

    def results(self) -> list[Any]:
        if error := self.exception():
            raise error
        returned = self.returned()
        return [returned.return_value if returned else self._verdict().result]

    def returned(self) -> Any:
        """Return the JobReturn that rank 0 has saved, also for a failure. A script saves none."""
        folder = self._recorded().attempts[-1]
        return pickle.loads(files.read_bytes(folder.result)) if folder.result.name in folder.names() else None

    def _recorded(self) -> JobStatus:
        return status.read_all(RunFolder(self.paths.folder), [int(self.job_id)])[int(self.job_id)]

    def _verdict(self) -> Verdict:
        self.wait()
        verdict = self._status().verdict
        assert verdict
        return verdict

    def stdout(self) -> str | None:
        return self._output("out")

    def stderr(self) -> str | None:
        return self._output("err")

    def _output(self, stream: str) -> str | None:
        logs = [attempt.log(0, stream) for attempt in self._status().attempts]
        texts = [log.read_text(errors="backslashreplace") for log in logs if log.exists()]
        return "".join(texts) if texts else None
