"""submitit's Slurm executor, set up to submit what a job asks for."""

import contextlib
import os
import shlex
from collections.abc import Callable, Iterator, Sequence

import submitit
from submitit.core.utils import FailedJobError

from orchestrate.backends.slurm import nodes, options, scheduler
from orchestrate.runs.folder import RunFolder
from orchestrate.runs.records import Job


class Executor(submitit.SlurmExecutor):
    def __init__(self, run: RunFolder, job: Job, command: list[str]) -> None:
        """`command` stands where submitit puts `python`, so submitit's own arguments follow it."""
        super().__init__(run.path / job.settings.submitit_folder, python="exec " + shlex.join(command))
        self.update_parameters(**options.parameters(job, nodes.excluded_for(run, job)))
        self._job = job

    @classmethod
    def affinity(cls) -> int:
        """A dry run needs no Slurm."""
        return 2

    def start_after(self, id: str) -> None:
        extra = self.parameters["additional_parameters"]
        extra["dependency"] = ",".join(filter(None, [extra.get("dependency"), f"afterany:{id}"]))
        self.update_parameters(additional_parameters=extra)

    def submit_calls(self, calls: Sequence[Callable[[], object]]) -> list[str]:
        """Submit them as one array, or a lone one as a plain job. Return their ids."""
        try:
            return scheduler.once_it_answers(lambda: self._submit_once(calls))
        except scheduler.Silent as problem:
            raise FailedJobError(str(problem)) from None

    def _submit_once(self, calls: Sequence[Callable[[], object]]) -> list[str]:
        """Slurm may have taken a job although its answer was lost. That copy never gets its call, and fails unseen."""
        try:
            with _environment(options.environment(self._job)):
                return [handle.job_id for handle in self.submit_array(calls)]
        except FailedJobError as error:
            if scheduler.is_silence(str(error)):
                raise scheduler.Silent(str(error)) from None
            raise


@contextlib.contextmanager
def _environment(fewer: dict[str, str]) -> Iterator[None]:
    """submitit calls sbatch with this process's own."""
    before = dict(os.environ)
    for name in before.keys() - fewer.keys():
        del os.environ[name]
    try:
        yield
    finally:
        os.environ.update(before)
