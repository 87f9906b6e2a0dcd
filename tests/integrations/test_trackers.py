"""One tracker run for each job. MLflow has a local store, W&B is offline, and a server is a port on loopback."""

import contextlib
import http.server
import json
import os
import socket
import threading
import time

import pytest
from harness import wait_for
from trackers import QUIET, mlflow_runs, wandb_runs

pytestmark = pytest.mark.slow
SECRET = os.urandom(20).hex()
RESTART = "hydra.launcher.max_restarts=1"
# The first attempt takes steps 0 to 2 and fails. The second takes 3 to 5.
TWO_ATTEMPTS = (
    "import os\nattempt = int(os.environ['ORCHESTRATE_ATTEMPT'])\nsteps = range(3 * attempt, 3 * attempt + 3)\n"
)
SILENT = (
    TWO_ATTEMPTS + "import orchestrate\nfor step in steps: orchestrate.log(step=step, loss=step / 2)\nassert attempt"
)
LOSSES = [(step, step / 2) for step in range(6)]


@pytest.fixture
def project(project):
    project.env |= QUIET | {"MLFLOW_TRACKING_URI": str(project.path / "store"), "HOME": str(project.path / ".home")}
    return project


def launch(project, tracker, script, *more, **options):
    keys = [f"hydra.launcher.tracker={tracker}", "+lr=0.1", *more]
    return project.run("-l", "--name=study", "--script", project.write("s.py", script), *keys, **options)


@contextlib.contextmanager
def closed_port():
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        yield held.getsockname()[1]


def holds_secret(project):
    return [
        path for path in project.path.glob("outputs/**/*") if path.is_file() and SECRET.encode() in path.read_bytes()
    ]


@pytest.mark.long
def test_a_programs_mlflow_run_continues_and_two_ranks_make_one(project):
    script = """
import mlflow, time
mlflow.set_experiment("own") if os.environ["RANK"] == "0" else time.sleep(1)
with mlflow.start_run():
    mlflow.log_params({"lr": "own", "attempt": attempt})
    for step in steps:
        mlflow.log_metric("loss", step / 2, step=step)
    mlflow.log_metrics({"rank": int(os.environ["RANK"])}, step=step)
    assert attempt or os.environ["RANK"] == "1"
"""
    launch(project, "mlflow", TWO_ATTEMPTS + script, RESTART, "-n2")
    (run,) = mlflow_runs(project)
    (job,) = project.jobs()
    assert (run["name"], run["status"], run["metrics"]["loss"]) == ("study/0", "FINISHED", LOSSES)
    assert run["params"] == {"lr": "own", "attempt": "0", "overrides.lr": "0.1"}
    assert run["tags"]["orchestrate.run"].startswith("study/")
    assert run["metrics"]["rank"] == [(2, 0), (5, 0)]
    assert job["metrics"] == {"loss": 2.5, "rank": 0}
    assert any("parameter attempt" in each for each in job["warnings"])


def test_a_programs_wandb_run_continues_and_two_ranks_make_one(project):
    script = """
import wandb
wandb.init(config={"lr": 5}, group="own")
for step in steps:
    wandb.log({"loss": step / 2, "val": {"a": 1}, "text": "no number"}, **{} if attempt else {"step": step})
assert attempt or os.environ["RANK"] == "1"
"""
    launch(project, "wandb", TWO_ATTEMPTS + script, RESTART, "-n2", env={"WANDB_API_KEY": SECRET})
    first, second = wandb_runs(project)
    assert first["id"] == second["id"]
    assert (second["name"], second["group"]) == ("study/0", "own")
    assert second["config"]["lr"] == 5
    assert second["config"]["overrides"] == {"lr": 0.1}
    assert [(row["_step"], row["loss"]) for row in first["rows"] + second["rows"]] == LOSSES
    assert project.jobs()[0]["metrics"] == {"loss": 2.5, "val.a": 1}
    assert not holds_secret(project)


def test_a_program_that_never_mentions_mlflow_has_its_metrics_sent(project):
    launch(project, "mlflow", SILENT, RESTART, env={"MLFLOW_EXPERIMENT_NAME": "named"})
    (run,) = mlflow_runs(project)
    assert (run["name"], run["status"], run["metrics"]) == ("study/0", "FINISHED", {"loss": LOSSES})
    assert run["params"] == {"overrides.lr": "0.1"}
    assert not project.jobs()[0]["warnings"]


@pytest.mark.long
def test_a_program_that_never_mentions_wandb_has_its_metrics_sent(project):
    launch(project, "wandb", SILENT, RESTART, env={"WANDB_API_KEY": SECRET})
    first, second = wandb_runs(project)
    assert first["id"] == second["id"]
    assert second["name"] == "study/0"
    assert second["group"].startswith("study/")
    for axis in ("step", "_step"):
        assert [(row[axis], row["loss"]) for row in first["rows"] + second["rows"]] == LOSSES
    assert not project.jobs()[0]["warnings"]
    assert not holds_secret(project)


@pytest.mark.long
def test_metrics_are_sent_while_the_job_runs(project):
    script = (
        "import orchestrate, os, time\norchestrate.log(step=1, a=2)\nwhile 'go' not in os.listdir(): time.sleep(0.1)"
    )
    running = project.start("-l", "--script", project.write("s.py", script), "hydra.launcher.tracker=mlflow")
    wait_for(lambda: list(project.path.glob("store/*/*/metrics/a")))
    project.run("cancel")
    running.ends(None)
    assert [(run["status"], run["metrics"]) for run in mlflow_runs(project)] == [("KILLED", {"a": [(1, 2)]})]


@pytest.mark.long
@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
def test_a_run_for_each_fold_stays_apart_and_each_continues(project, tracker):
    opening = {"wandb": "wandb.init(name=name)", "mlflow": "mlflow.start_run(run_name=name)"}[tracker]
    script = f"""
import {tracker}
for name in ["a", "b", "c"][attempt:]:
    with {opening}:
        assert attempt or name == "a"
"""
    launch(project, tracker, TWO_ATTEMPTS + script, RESTART)
    runs = {"wandb": wandb_runs, "mlflow": mlflow_runs}[tracker](project)
    assert sorted(dict.fromkeys((run["name"], run["id"]) for run in runs).keys())[1][0] == "b"
    assert len({run["id"] for run in runs}) == len({run["name"] for run in runs}) == 3


@pytest.mark.long
def test_an_id_that_the_program_chooses_wins(project):
    launch(project, "wandb", "import wandb\nwandb.init(id='mine', name='own')")
    assert [(run["id"], run["name"]) for run in wandb_runs(project)] == [("mine", "own")]


@pytest.mark.long
@pytest.mark.parametrize("tracker", ["wandb", "mlflow"])
@pytest.mark.parametrize("kind", ["lightning", "trainer"])
def test_a_frameworks_logger_continues_one_run_after_an_interruption(project, kind, tracker):
    keys = ["--script", project.copy("stacks.py"), f"hydra.launcher.tracker={tracker}", "--", kind, tracker]
    running = project.start("-l", "-n2", *keys)
    running.shows("crawling", timeout=200)
    project.run("cancel")
    running.ends(None)
    if tracker == "mlflow":
        assert [run["status"] for run in mlflow_runs(project)] == ["KILLED"]
    project.write("go", "")
    project.run("resume")
    if tracker == "mlflow":
        (run,) = mlflow_runs(project)
        assert run["status"] == "FINISHED"
        assert len(run["metrics"]["loss"]) == 40
    else:
        first, second = wandb_runs(project)
        losses = [row for row in first["rows"] + second["rows"] if row.keys() & {"loss", "train/loss"}]
        assert first["id"] == second["id"]
        assert len(losses) == 40
    assert "loss" in (metrics := project.jobs()[0]["metrics"])
    assert "train/loss" not in metrics


@pytest.mark.long
def test_a_search_reads_what_goes_only_to_the_tracker(project):
    script = project.write("s.py", "import sys, mlflow\nmlflow.log_metric('score', float(sys.argv[1]))")
    search = ["--search", "2", "--maximize", "score", "+x=interval(0,1)", "hydra.launcher.tracker=mlflow"]
    project.run("-l", "--script", script, *search, "--", "${x}")
    assert [job["metrics"]["score"] for job in project.jobs()] == [
        float(job["overrides"][0].partition("=")[2]) for job in project.jobs()
    ]
    assert len(mlflow_runs(project)) == 2


OWN_MLFLOW = """
import mlflow
mlflow.set_experiment("own")
with mlflow.start_run():
    mlflow.log_param("a", 1), mlflow.set_tag("b", 2), mlflow.log_text("kept", "notes/text.txt")
    for step in range(6):
        mlflow.log_metric("loss", step / 2, step=step)
"""
OWN_WANDB = "import wandb\nwandb.init()\nwandb.log({'loss': 2.5})"
NEITHER = "import orchestrate\norchestrate.log(loss=2.5)"


@pytest.mark.parametrize(
    ("tracker", "script"),
    [
        pytest.param("mlflow", OWN_MLFLOW, id="own mlflow"),
        pytest.param("mlflow", NEITHER, id="sent to mlflow"),
        pytest.param("wandb", OWN_WANDB, id="own wandb"),
        pytest.param("wandb", NEITHER, id="sent to wandb"),
    ],
)
@pytest.mark.long
def test_a_tracker_that_is_down_costs_a_warning(project, tracker, script):
    with closed_port() as port:
        env = {"MLFLOW_TRACKING_URI": f"http://me:{SECRET}@127.0.0.1:{port}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
        env |= {"WANDB_BASE_URL": f"http://127.0.0.1:{port}", "WANDB_MODE": None, "WANDB_INIT_TIMEOUT": "3"}
        launch(project, tracker, script, env=env | {"WANDB_API_KEY": SECRET})
    (job,) = project.jobs()
    assert job["state"] == "completed"
    assert job["metrics"] == {"loss": 2.5}
    assert not holds_secret(project)
    assert any(words in each for each in job["warnings"] for words in ("is not available", "lacks some or all"))
    if script == OWN_MLFLOW:
        assert [path.read_text() for path in project.path.glob("outputs/**/notes/text.txt")] == ["kept"]


class ResumingWandb(http.server.BaseHTTPRequestHandler):
    """A W&B server that knows every run already, with `checkpoint: first` in its config."""

    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        project = {"id": "p", "name": "p", "entity": {"id": "e", "name": "e"}}
        run = {"id": "r", "name": "r", "displayName": "r", "project": project, "tags": []}
        run |= {"config": json.dumps({"checkpoint": {"value": "first"}}), "wandbConfig": json.dumps({"t": 1})}
        run |= {"historyTail": "[]", "eventsTail": "[]", "summaryMetrics": "{}"}
        run |= dict.fromkeys(["logLineCount", "historyLineCount", "eventsLineCount"], 0)
        data = {"viewer": {"id": "u", "entity": "e", "username": "u", "flags": "{}", "teams": {"edges": []}}}
        data["serverInfo"] = {"features": []}
        if b"RunResumeStatus" in body:
            data = {"model": project | {"bucket": run}}
        elif b"upsertBucket" in body:
            data = {"upsertBucket": {"bucket": run, "inserted": False}}
        answer = json.dumps({"data": data}).encode()
        self.send_response(200)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)


@pytest.mark.long
def test_a_later_attempt_may_change_the_config_that_wandb_has_loaded(project):
    script = """
assert attempt
import wandb
wandb.init()
assert wandb.run.resumed and wandb.config.checkpoint == "first"
wandb.config.update({"checkpoint": "second"})
wandb.config.checkpoint += " and third"
print(wandb.config.checkpoint)
os._exit(0)
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), ResumingWandb) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        env = {"WANDB_BASE_URL": f"http://127.0.0.1:{server.server_port}", "WANDB_MODE": None, "WANDB_API_KEY": SECRET}
        done = launch(project, "wandb", TWO_ATTEMPTS + script, RESTART, "hydra.launcher.stop_grace_s=1", env=env)
        server.shutdown()
    assert "second and third" in done.out


@pytest.mark.long
def test_a_launcher_that_has_started_wandbs_service_leaves_its_detached_jobs_their_own(project):
    body = "while not os.path.exists('go'):\n    time.sleep(0.1)\nwandb.init().log({'a': 1})"
    project.run("-l", "--detach", "--app", project.app(body, "import wandb\nwandb.setup().ensure_service()"))
    project.write("go", "")
    project.run("wait")
    assert [row["a"] for run in wandb_runs(project) for row in run["rows"]] == [1]


@pytest.mark.long
def test_a_job_that_runs_again_after_it_has_completed_gets_a_new_run(project):
    for loss in (1, 2):
        launch(project, "mlflow", f"import mlflow\nmlflow.log_metric('loss', {loss}, step=0)", "hydra.sweep.dir=run")
    assert sorted(run["metrics"]["loss"] for run in mlflow_runs(project)) == [[(0, 1)], [(0, 2)]]


class SlowMlflow(http.server.BaseHTTPRequestHandler):
    """It has one run, and takes its time over each call that brings metrics."""

    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        steps = [int(each.get("step", 0)) for each in body.get("metrics", [body] if "log-metric" in self.path else [])]
        time.sleep(1.5 if steps else 0)
        self.server.steps += steps
        info = {"run_id": "a" * 32, "experiment_id": "0", "lifecycle_stage": "active", "status": "RUNNING"}
        answer = json.dumps({"run": {"info": info, "data": {}}, "run_info": info}).encode()
        self.send_response(200)
        self.send_header("Content-Length", len(answer))
        self.end_headers()
        self.wfile.write(answer)

    do_POST = do_GET


@pytest.mark.long
def test_a_slow_mlflow_gets_every_metric_and_holds_up_few_steps(project):
    script = """
import mlflow, time
with mlflow.start_run():
    began = time.monotonic()
    for step in range(40):
        mlflow.log_metric("loss", 1, step=step)
    assert time.monotonic() - began < 20
"""
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), SlowMlflow) as server:
        server.steps = []
        threading.Thread(target=server.serve_forever, daemon=True).start()
        launch(project, "mlflow", script, env={"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{server.server_port}"})
        server.shutdown()
    assert sorted(server.steps) == list(range(40))
    assert "MLflow is slow" in project.jobs()[0]["warnings"][0]
