"""For the tests of services: a project with tests/programs/server.py, and the overrides that start that."""

import json
import sys
from pathlib import Path

from hydra.core.override_parser.types import Quote, QuotedString

SERVER = f"{sys.executable} server.py"
URL = "+url=${service:web}"


def service(name="web", command=SERVER, **settings):
    """Return the overrides for one service. Interpolations in its settings stay in force."""
    texts = {key: QuotedString(str(value), Quote.single).with_quotes() for key, value in settings.items()}
    texts["command"] = QuotedString(command, Quote.single).with_quotes()
    return [f"hydra.launcher.services.{name}.{key}={text}" for key, text in texts.items()]


def app(project, body, top=""):
    """Return the arguments for a Hydra program whose task has `ask`, `connect` and the address of `web` as cfg.url."""
    project.copy("server.py", "client.py")
    return ["--app", project.app(body, f"from client import ask, connect\n{top}"), URL]


def on_record(job):
    return {
        each["label"]: each for each in map(json.loads, Path(job["logs"], "services.jsonl").read_text().splitlines())
    }
