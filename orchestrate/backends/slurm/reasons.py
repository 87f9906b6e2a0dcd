"""Says in plain words why Slurm holds a job. Slurm's own code follows, as a site's help pages go by that."""

import re

from orchestrate.backends.slurm.scheduler import Entry
from orchestrate.runs import files
from orchestrate.runs.records import State, Stop
from orchestrate.runs.status import JobStatus

_WHOSE = r"(QOS|Assoc(iation)?)"
_REASONS = {  # The first that matches counts.
    r"Priority": "other jobs are ahead of it in the queue",
    r"Resources": "it waits for nodes, cores or GPUs to come free",
    r"BeginTime": "its start time has not come",
    r"DependencyNeverSatisfied": "a job that it depends on has failed, so it will never start: `cancel` it",
    r"Dependency": "it waits for another Slurm job to end",
    r"JobArrayTaskLimit": "it waits for earlier jobs of its sweep, as hydra.launcher.array_parallelism asks",
    r"JobHeldUser": "you have held it; `scontrol release` frees it",
    r"JobHeldAdmin": "an administrator has held it",
    r"JobHoldMaxRequeue": "Slurm has held it after too many requeues; `scontrol release` frees it",
    r"(?i).*requeued.in.held.state|.*requeued.held": "Slurm has requeued and held it; `scontrol release` frees it",
    r"Partition(Down|Inactive)": "its partition is closed for now",
    r"PartitionTimeLimit": "it asks for more time than its partition allows: lower hydra.launcher.timeout_min",
    r"Partition(NodeLimit|Config)|BadConstraints": "its partition has no such nodes as it asks for, or too few",
    r"Reservation": "its reservation has not begun",
    r"ReqNodeNotAvail.*(?i:reserved for maintenance)": (
        "it would overlap a maintenance window; with a lower hydra.launcher.timeout_min it may start before that"
    ),
    r"ReqNodeNotAvail.*|NodeDown|Nodes required for job are DOWN.*": "nodes that it needs are down or reserved",
    r"Licenses": "it waits for a licence",
    r"Cleaning": "Slurm is still clearing up after its last attempt",
    r"Prolog": "Slurm is preparing its nodes",
    r"Invalid(Account|QOS)|(Account|QOS)NotAllowed": "Slurm does not accept its account or QOS here",
    rf"{_WHOSE}Max\w*Per(Job|Node)\w*": "it asks for more than one job may have, so it cannot start: ask for less",
    rf"{_WHOSE}Min\w+": "it asks for less than its QOS requires, so it cannot start: ask for more",
    rf"{_WHOSE}Grp\w*Run\w*Min\w*": "your group's running jobs hold all the time that it may reserve",
    rf"{_WHOSE}Grp\w*(Min|Wall)\w*": "your group has too little of its computing time left",
    rf"{_WHOSE}Grp\w+|\w*Max\w*PerAccount\w*": "your group's jobs use all that it may have at once",
    rf"{_WHOSE}(Max|Job|Resource)\w+": "your other jobs use all that you may have at once",
}
_STATES = {
    "PENDING": "it is in Slurm's queue",
    "CONFIGURING": "Slurm is preparing its nodes",
    "SUSPENDED": "Slurm has suspended it, and may continue it",
}
_INTERRUPTIONS = {
    Stop.PREEMPT: "it was preempted",
    Stop.TIMEOUT: "it reached its time limit",
    Stop.EVICT: "its allocation ended",
}


def of(found: JobStatus, entry: Entry) -> str:
    """Slurm keeps a requeued job back for a minute or two, which it calls `BeginTime`."""
    if found.state is not State.PENDING or found.attempt is None:
        return in_words(entry)
    verdict = found.attempts[-1].verdict()
    what = "Slurm ended it (a preemption, a requeue or a failed node)"
    if verdict and verdict.stop:
        what = _INTERRUPTIONS.get(verdict.stop, verdict.note)
    elif verdict is None and files.is_listed(found.attempts[-1].stop_record):
        what = _INTERRUPTIONS[Stop.PREEMPT]
    elif verdict:
        what = "its last attempt failed"
    if entry.reason in ("", "BeginTime"):
        return f"{what}, and waits to start again"
    return f"{what}, and waits to start again: {in_words(entry)}"


def in_words(entry: Entry) -> str:
    if not entry.reason:
        return _STATES.get(entry.state, entry.state.lower())
    for pattern, words in _REASONS.items():
        if re.fullmatch(pattern, entry.reason):
            return f"{words} ({entry.reason})"
    return f"Slurm holds it ({entry.reason})"
