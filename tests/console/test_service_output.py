"""Services in the console, `logs`, `status`, `watch` and the API."""

import service_jobs
from harness import wait_for

import orchestrate
from orchestrate.console.watch import layout
from orchestrate.console.watch.board import Board, Focus
from orchestrate.console.watch.selection import Runs
from orchestrate.runs.folder import RunFolder


def test_a_services_lines_have_its_label_and_its_address_shows(project):
    command = "echo warming; while [ ! -e warm ]; do sleep 0.05; done; echo up; exec sleep 600"
    app = project.app("print('trains')\nwhile not os.path.exists('go'): time.sleep(0.05)")
    launch = project.start("-l", "--app", app, *service_jobs.service("web", command, ready="log:up"))
    launch.shows("[web] warming")
    wait_for(lambda: [each["state"] for each in project.jobs()[0]["services"]] == ["starting"])
    project.write("warm", "")
    launch.shows("[rank 0] trains")
    (job,) = project.jobs()
    line = f"service web ready at {job['services'][0]['address']}"
    assert line in project.run("status").out
    board = Board(Runs([RunFolder(job["run"])]))
    picture = board.read(Focus(board.read(Focus()).keys[0], rows=1, lines=9))
    assert {line, "[web] up"} <= {each.plain.rstrip() for each in layout.screen(picture, 80, 24)}

    project.write("go", "")
    launch.ends()
    assert project.run("logs").out == "[web] warming\n[web] up\n[rank 0] trains\n"
    assert project.run("logs", "--service", "web", "--tail", "1").out == "[web] up\n"
    assert project.run("logs", "--rank", "0").out == "[rank 0] trains\n"
    assert "Choose from: web" in project.refused("logs", "--service", "db")
    (job,) = orchestrate.Run(job["run"]).jobs
    assert (job.services[0].state, job.logs(service="web")) == ("stopped", "warming\nup\n")
