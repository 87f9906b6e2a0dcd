"""How services start, die and end, and who is blamed. One sweep runs all cases, with real processes."""

import case_sweeps
import pytest
from harness import log_of, stand_in_gpus, verdict_of
from service_jobs import SERVER, app, on_record, service

RANK = """
    case = cfg.case
    if case in ("dies_slowly", "closes_its_port"):
        ask(cfg.url, "die slowly" if case == "dies_slowly" else "close")
        ask(cfg.url)
    elif case in ("killed", "dead_daemon", "dead_child", "exits"):
        connect(cfg.url, "exit" if case == "exits" else "kill")
        time.sleep(600)
    elif case == "killed_in_a_call":
        return ask(cfg.url, "kill")["version"]
    elif case == "told_to_exit":
        ask(cfg.url, "exit")
        time.sleep(0.5)
    elif case == "follows_its_rank":
        kept.append(connect(cfg.url, "follow"))
        kept[0].recv(3)
        raise ValueError("a bug of the rank's")
    elif case == "wrong_address":
        ask("127.0.0.1:" + str(cfg.port + 1))
    elif case == "restart" and os.environ["ORCHESTRATE_ATTEMPT"] == "0":
        ask(cfg.url, "kill")
        ask(cfg.url)
    else:
        answer = ask(cfg.url)
        return [answer["age_s"], answer["env"]["ORCHESTRATE_ATTEMPT"]]
"""
SETTINGS = """
    case: none
    port: ${service:web.port}
    readiness: {http: "http:/health", unhealthy: "http:/health", log: "log:^serving now$", silent: "log:never"}
    timeouts: {unhealthy: 3, other_port: 3, silent: 3}
    restarts: {restart: 1}
    hydra:
      launcher:
        max_restarts: ${oc.select:restarts.${case},0}
"""
COMPLETING = ["plain", "http", "log", "daemon", "family", "stubborn", "told_to_exit", "restart"]
# What is said of the service, and what else its failure report has.
BLAMED = {
    "crash": ("exited with status 1 before it was ready: ImportError: no such model", "loading"),
    "other_port": ("was not ready after 3 s", "It listens on 127.0.0.1:"),
    "unhealthy": ("was not ready after 3 s", "GET /health gives status 503"),
    "silent": ("was not ready after 3 s", "No line of its output matches 'never'"),
    "dies_slowly": ("exited with status 1: RuntimeError: the model is broken", "Traceback"),
    "closes_its_port": ("has stopped listening on its port", "loading"),
    "killed": ("was killed by SIGKILL", "loading"),
    "killed_in_a_call": ("was killed by SIGKILL", "loading"),
    "exits": ("exited with status 0", "loading"),
    "dead_daemon": ("was killed by SIGKILL", "loading"),
    "dead_child": ("has lost the process that listened on its port", "loading"),
}
RANKS_FAULT = {"follows_its_rank": "ValueError", "wrong_address": "ConnectionRefusedError"}
LONG = ["closes_its_port", "dead_child", "silent", "family"]


@pytest.fixture(scope="module")
def jobs(shared_project, request):
    cases = case_sweeps.selected(request, [*COMPLETING, *BLAMED, *RANKS_FAULT])
    shared_project.write("conf/config.yaml", SETTINGS)
    web = service(
        command=f"{SERVER} ${{case}}",
        ready="${oc.select:readiness.${case},port}",
        ready_timeout_s="${oc.select:timeouts.${case},60}",
    )
    program = [*app(shared_project, RANK, "kept = []"), "--config-path=conf", "--config-name=config"]
    shared_project.run("-l", *program, *web, f"case={','.join(cases)}", code=None, env=stand_in_gpus(8))
    shared_project.is_left_clean()
    return shared_project.cases()


@pytest.mark.parametrize("case", case_sweeps.marked(COMPLETING, LONG))
def test_a_job_is_done_when_its_ranks_are(jobs, case):
    job = jobs[case]
    assert job["state"] == "completed"
    assert job["attempts"] == (2 if case == "restart" else 1)
    if case != "told_to_exit":
        assert "asked to end" in log_of(job, "service-web.out")
        assert on_record(job)["web"]["state"] == "stopped"


@pytest.mark.parametrize("case", ["http", "log"])
def test_ranks_wait_for_the_chosen_sign_and_not_for_the_port(jobs, case):
    age_s, _ = jobs[case]["result"]
    assert age_s >= 1


@pytest.mark.parametrize("case", ["restart"])
def test_a_restart_starts_the_service_again(jobs, case):
    _, attempt_of_service = jobs[case]["result"]
    assert attempt_of_service == "1"


@pytest.mark.parametrize("case", ["stubborn"])
def test_a_descendant_that_ignores_sigterm_is_killed(jobs, case):
    assert "did not end at SIGTERM, and was killed" in log_of(jobs[case], "service-web.out")


@pytest.mark.parametrize("case", case_sweeps.marked(BLAMED, LONG))
def test_a_service_that_dies_or_is_never_ready_is_blamed(jobs, case):
    job = jobs[case]
    what, more = BLAMED[case]
    assert (job["failure"]["kind"], job["failure"]["rank"]) == ("service", None)
    assert job["failure"]["message"] == f"service web ({job['failure']['host']}) {what}"
    assert more in verdict_of(job)["detail"]
    assert on_record(job)["web"]["state"] == "failed"


@pytest.mark.parametrize("case", ["crash", "other_port"])
def test_no_rank_starts_without_its_service(jobs, case):
    assert verdict_of(jobs[case])["note"] == "No rank was started."


@pytest.mark.parametrize("case", RANKS_FAULT)
def test_a_ranks_own_fault_is_not_put_on_the_service(jobs, case):
    failure = jobs[case]["failure"]
    assert (failure["kind"], failure["rank"]) == ("exception", 0)
    assert RANKS_FAULT[case] in failure["message"]
