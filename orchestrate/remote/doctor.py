"""`doctor --on`: checks the way to a host and back, and then has the host check itself."""

import argparse
import tempfile
from pathlib import Path

from orchestrate.cli.doctor.findings import OK, PROBLEM, Finding, show
from orchestrate.remote import commands, ssh
from orchestrate.remote.project import Project
from orchestrate.remote.session import Session
from orchestrate.runs.find import RECEIVED
from orchestrate.util.errors import Refused


def check(argv: list[str], options: argparse.Namespace, project: Project) -> int:
    place = project.place(options.on)
    try:
        ssh.connect(place.host)
        show([Finding(OK, f"ssh logs in to {place.host}")])
        with Session(place) as session:
            about = session.ask(to="look", cwd="", runs=[])
        show([Finding(OK, f"orchestrate answers there, from {about['command']}")])
        count = commands.send(place, project)
        show([Finding(OK, f"the project's {count} file(s) are in {about['project']}")])
        with tempfile.TemporaryDirectory() as folder:
            ssh.pull(place.host, f"{about['project']}/{RECEIVED}", Path(folder), ["--exclude=*"])
        show([Finding(OK, "rsync fetches from there")])
        backend = [] if options.backend else ["-l"]
        if backend and about["has_slurm"]:
            show([Finding(OK, "it has sbatch. What follows checks the host itself: add -g to check an allocation")])
        ending = commands.obey(place, project.cwd(), {"argv": [*argv, *backend]})
        if not ending.is_known:
            raise Refused(f"the connection to {place.host} was lost")
    except Refused as refusal:
        show([Finding(PROBLEM, str(refusal))])
        return 1
    return ending.code
