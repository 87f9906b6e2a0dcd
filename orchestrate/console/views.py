"""The rows that `status` and the API's tables show: which jobs, at which step, averaged and sorted how."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from orchestrate.console import activity, groups, paper, report
from orchestrate.console.report import Row
from orchestrate.console.screen import Screen
from orchestrate.runs.folder import RunFolder
from orchestrate.util.errors import Refused
from orchestrate.util.words import numbered


@dataclass(frozen=True)
class View:
    at: str | None = None
    over: str | None = None  # The jobs that differ only in these keys are averaged.
    metrics: Sequence[str] = ()  # Each may end in :min or :max, which says what its best value is.
    sort: str | None = None
    descending: bool = False
    numbers: Collection[int] = ()
    states: Collection[str] = ()

    @property
    def names(self) -> list[str]:
        return [report.name_and_aim(word)[0] for word in self.metrics]

    def of(self, every: list[Row]) -> tuple[list[Row], list[Row]]:
        """Return those of the jobs that are wanted, and their groups."""
        missing = set(self.numbers) - {row["number"] for row in every}
        if missing:
            raise Refused(f"there is no {numbered('job', missing)}. `status` without --job shows the jobs.")
        jobs = [row for row in every if not self.numbers or row["number"] in self.numbers]
        jobs = [row for row in jobs if not self.states or {row["state"], activity.state(row)} & set(self.states)]
        if not jobs:
            return [], []
        found = groups.means(jobs, self.over) if self.over else []
        if self.sort:
            jobs = report.sort(jobs, self.sort, self.descending)
            found = found and report.sort(found, self.sort, self.descending)
        if self.metrics:
            for name in self._unknown_names(every):
                Screen().say(f"warning: {report.unknown_metric(every, name)}")
            jobs = report.only(jobs, self.names)
            found = report.only(found, self.names)
        return jobs, found

    def _unknown_names(self, every: list[Row]) -> list[str]:
        return [name for name in self.names if name not in ("result", *report.value_names(every))]

    def for_paper(self, runs: Sequence[RunFolder], style: paper.Style) -> str:
        every = [row for run in runs for row in report.rows(run, self.at)]
        for name in self._unknown_names(every):
            report.require_metric(every, name)
        jobs, found = self.of(every)
        rows = found or jobs
        if not rows:
            raise Refused("there is no job to make a table of. `status` without options shows the jobs.")
        names = self.names or [
            name for name in report.value_names(rows) if any(report.is_finite(report.value_of(r, name)) for r in rows)
        ]
        aims = {name: aim for name in names if (aim := self._aim(name, runs))}
        unknown = [name for name in names if name not in aims]
        if unknown:
            fix = f"Say which is best, as in --metrics {unknown[0]}:max or {unknown[0]}:min"
            Screen().say(f"nothing is bold under {', '.join(unknown)}. {fix}")
        return paper.table(rows, style, names, aims)

    def _aim(self, name: str, runs: Sequence[RunFolder]) -> str | None:
        """Return whether a metric's `min` or its `max` is the best. What the user has said of it goes first."""
        said = [report.name_and_aim(word) for word in (*self.metrics, self.at or "")]
        for run in runs:
            search = run.search()
            if search:
                said.append((search.metric, "max" if search.maximizes else "min"))
        said.append((name, paper.aim_by_name(name)))
        return next((aim for metric, aim in said if metric == name and aim), None)
