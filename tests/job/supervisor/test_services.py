"""What a service is given, and how it takes part in stops, stalls and the other ways to launch."""

import json
import re
import signal
import socket
import sys
import time

import psutil
import pytest
from harness import log_of, stand_in_gpus, verdict_of, wait_for
from service_jobs import SERVER, URL, app, on_record, service

HARD = 'it\'s "a" $(touch made) `touch made`; * \\'


def test_a_service_gets_the_jobs_environment_and_gpus_of_its_own_but_is_no_rank(project):
    body = """
        web, late = ask(cfg.url), ask(os.environ["LATE"])
        print(json.dumps([dict(os.environ), web, late, cfg.port]))
    """
    first = service(command=f"{SERVER} ${{text}} ${{job_dir}}/out ${{PORT}}", gpus=2)
    second = service("late", f"{SERVER} ${{service:web}} ${{service:web.host}}", gpus=1)
    given = ["+hydra.job.env_set.LATE=${service:late}", "+hydra.job.env_set.KEY=${oc.env:OUTER}"]
    given += ["+port=${service:web.port}", "+text=${oc.env:OUTER}"]
    env = stand_in_gpus(5) | {"OUTER": HARD, "RANK": "7", "http_proxy": "http://127.0.0.1:9", "no_proxy": "lab"}
    done = project.run("-l", "-n2", *app(project, body, "import json"), *first, *second, *given, env=env)
    rank, web, late, port = json.loads(re.search(r"\[rank 0\] (.*)", done.out)[1])
    job = project.jobs()[0]

    assert [each["CUDA_VISIBLE_DEVICES"] for each in (rank, web["env"], late["env"])] == ["0,1", "2,3", "4"]
    assert web["argv"] == [HARD, f"{job['dir']}/out", str(port)]
    assert not (project.path / "made").exists()
    assert late["argv"] == [f"127.0.0.1:{port}", "127.0.0.1"]
    assert late["age_s"] < web["age_s"]
    assert (web["env"]["HOST"], web["env"]["PORT"]) == ("127.0.0.1", str(port))
    assert not [name for name in web["env"] if re.search(r"RANK|WORLD_SIZE|MASTER_|TORCHELASTIC|SUBMITIT", name)]
    for name in ("KEY", "LATE", "ORCHESTRATE_JOB_DIR", "ORCHESTRATE_SECRET", "no_proxy"):
        assert web["env"][name] == rank[name]
    assert rank["no_proxy"] == "lab,127.0.0.1"
    assert on_record(job)["late"]["address"] == rank["LATE"]


def test_a_queued_job_runs_the_server_that_was_launched_and_no_two_jobs_meet(project):
    body = """
        answer = ask(cfg.url)
        assert answer["env"]["ORCHESTRATE_JOB_DIR"] == os.environ["ORCHESTRATE_JOB_DIR"]
        print("served")
        while not os.path.exists("go"):
            time.sleep(0.05)
        return answer["version"], answer["env"]["CUDA_VISIBLE_DEVICES"] + os.environ["CUDA_VISIBLE_DEVICES"]
    """
    arguments = ["-l", *app(project, body), *service(gpus=1), "+seed=range(3)", "hydra.sweep.dir=run"]
    launch = project.start(*arguments, env=stand_in_gpus(4))
    launch.shows("served", 2)
    assert [job["state"] for job in project.jobs("run")] == ["running", "running", "pending"]
    project.write("server.py", "raise SystemExit('edited after the launch')")
    project.write("go", "")
    launch.ends()
    versions, gpus = zip(*(job["result"] for job in project.jobs("run")), strict=True)
    assert set(versions) == {"as launched"}
    assert gpus[:2] == ("10", "32")

    again = project.run("-l", "--app", "app.py", URL, *service(gpus=0), "+seed=range(3)", "--into", "run")
    assert "jobs 0-2 skipped, as completed" in again.err
    other = project.run(
        "-l", "--app", "app.py", URL, *service(command="false", gpus=0), "+seed=0", "--into", "run", code=1
    )
    assert "job 3 failed: service web" in other.err


@pytest.mark.long
@pytest.mark.parametrize("edited", ["serve.sh", "notes.py"])
def test_a_shell_that_reads_an_edited_script_fails_the_job_and_other_edits_do_not(project, edited):
    project.write("serve.sh", f"{SERVER} & while sleep 0.05; do read < /etc/passwd; done")
    project.write("notes.py", "")
    body = "print('served'); [time.sleep(0.05) for _ in iter(lambda: os.path.exists('go'), True)]; time.sleep(1)"
    arguments = [*app(project, body), *service(command="bash serve.sh"), "+seed=0,1"]
    launch = project.start("-l", *arguments, "hydra.launcher.array_parallelism=1")
    launch.shows("served")
    project.write("new", (project.path / edited).read_text() + "\n# edited\n")
    (project.path / "new").replace(project.path / edited)
    project.write("go", "")
    while edited == "notes.py" and launch.poll() is None:
        (project.path / edited).read_text()  # As an editor or a linter would.
        time.sleep(0.02)
    launch.ends(None)
    failure = project.jobs()[1]["failure"]
    assert "serve.sh has changed since the launch" in failure["message"] if edited == "serve.sh" else failure is None


def test_a_stranger_on_the_port_does_not_make_a_service_ready(project):
    command = "echo $PORT > port.tmp; mv port.tmp port; until [ -e taken ]; do sleep 0.1; done; sleep 1; exit 5"
    launch = project.start("-l", *app(project, "print('started')"), *service(command=command))
    wait_for((project.path / "port").exists)
    with socket.create_server(("127.0.0.1", int((project.path / "port").read_text()))):
        project.write("taken", "")
        launch.ends(1)
    assert "started" not in launch.out
    assert "A process that is not the service's has taken port" in launch.err


def test_at_an_interrupt_services_outlive_the_save_and_end_in_reverse_order(project):
    body = """
        signal.signal(signal.SIGINT, lambda *_: (time.sleep(1), print("saved", ask(cfg.url)["version"]), sys.exit()))
        print("training")
        time.sleep(600)
    """
    last_words = f"trap 'sleep 0.5; {sys.executable} last.py ${{service:web}}; exit' TERM; echo up; sleep 600 & wait"
    project.write("last.py", "import client, sys; print('still there', client.ask(sys.argv[1])['version'])")
    launch = project.start(
        "-l", *app(project, body, "import signal"), *service(), *service("late", last_words, ready="log:up")
    )
    launch.shows("training")
    launch.send_signal(signal.SIGINT)
    assert "saved as launched" in launch.ends(130).out
    job = project.jobs()[0]
    assert job["state"] == "stopped"
    assert "still there as launched" in log_of(job, "service-late.out")


@pytest.mark.long
def test_a_signal_that_comes_while_a_failed_attempt_ends_its_service_stops_the_restart(project):
    body = "assert os.environ['ORCHESTRATE_ATTEMPT'] != '0'; time.sleep(600)"
    slow_end = service(command="trap 'echo ending; sleep 2.5; exit' TERM; echo up; sleep 600 & wait", ready="log:up")
    launch = project.start("-l", *app(project, body), *slow_end, "hydra.launcher.max_restarts=1")
    launch.shows("[web] ending")
    launch.terminate()
    launch.ends(None, timeout=30)
    assert project.jobs()[0]["state"] == "cancelled"


def test_a_cancel_reaches_a_job_whose_service_is_still_starting(project):
    launch = project.start("-l", "-n2", *app(project, "print('started')"), *service(command="touch begun; sleep 600"))
    wait_for((project.path / "begun").exists)
    assert "service web is not ready yet" in project.run("stacks").out
    project.run("cancel")
    assert "started" not in launch.ends(None).out
    assert project.jobs()[0]["state"] == "cancelled"


@pytest.mark.parametrize("victim", ["guard", pytest.param("supervisor", marks=pytest.mark.long)])
def test_nothing_outlives_a_killed_helper(project, victim):
    body = "print('training'); time.sleep(600)"
    launch = project.start("-l", *app(project, body), *service(command=f"{SERVER} stubborn"))
    launch.shows("training")
    guard = psutil.Process(on_record(project.jobs()[0])["web"]["pid"]).parent()
    (guard if victim == "guard" else guard.parent()).kill()
    launch.ends(1)
    project.is_left_clean()
    assert project.jobs()[0]["failure"]["kind"] == ("service" if victim == "guard" else "lost")


WAITS = {
    "recv": "ask(cfg.url, 'hang')",
    "timeout": "c = connect(cfg.url, 'hang'); c.settimeout(500); c.recv(1)",
    "select": "import select; select.select([connect(cfg.url, 'hang')], [], [])",
    "asyncio": "import asyncio; asyncio.run(wait(connect(cfg.url, 'hang')))",
    "thread": "import concurrent.futures as f; f.ThreadPoolExecutor().submit(ask, cfg.url, 'hang').result()",
    "child": "os.system(f'{sys.executable} -c \"import client; client.ask({cfg.url!r}, \\'hang\\')\"')",
}
STALLS = ["hydra.launcher.stall_report_s=1", "hydra.launcher.stall_kill_s=2"]


@pytest.mark.parametrize("way", [pytest.param(way, marks=[pytest.mark.long] * (way != "timeout")) for way in WAITS])
def test_a_rank_that_waits_for_an_idle_service_is_reported_with_its_name(project, way):
    top = "async def wait(c):\n    import asyncio\n    await (await asyncio.open_connection(sock=c))[0].read()"
    done = project.run("-l", *app(project, WAITS[way], top), *service("other"), *service(), *STALLS, code=1)
    assert re.search(r"rank 0 \(\S+\) is waiting for service web at \S+\.py", done.err)
    assert "Service web is idle" in done.err
    assert "service other" not in done.err
    assert project.jobs()[0]["failure"]["kind"] == "service"


@pytest.mark.long
def test_a_slow_start_is_no_stall_and_a_service_that_works_is_waited_for(project):
    slow = service(command=f"sleep 4; {SERVER}")
    done = project.run("-l", *app(project, "print('started'); ask(cfg.url, 'compute')"), *slow, *STALLS)
    assert done.err.count("has made no progress") == 1
    assert "Service web is working" in done.err


@pytest.mark.long
@pytest.mark.parametrize("call", ["ask(cfg.url)", "kept.send(b'.')"])
def test_a_rank_that_polls_a_service_is_reported_with_its_name(project, call):
    body = f"kept = connect(cfg.url)\nwhile not os.path.exists('go'):\n    {call}\n    time.sleep(0.3)"
    if "kept" in call:
        body = body.replace("cfg.url", "cfg.url, 'hang'")
    launch = project.start("-l", *app(project, body), *service(), "hydra.launcher.stall_report_s=3")
    launch.shows("has made no progress", timeout=30)
    project.write("go", "")
    assert re.search(r"rank 0 \(\S+\) is (still calling|waiting for) service web", launch.ends().err)


@pytest.mark.long
def test_an_open_connection_alone_is_no_wait(project):
    body = "kept = connect(cfg.url, 'hang'); time.sleep(4)"
    done = project.run("-l", *app(project, body), *service(), *STALLS)
    assert "has made no progress" in done.err
    assert "service web" not in done.err


@pytest.mark.parametrize("way", ["--script", pytest.param("--exec", marks=pytest.mark.long), "--debug"])
def test_a_script_gets_the_address_as_an_argument(project, way):
    project.copy("server.py", "client.py")
    text = f"#!{sys.executable}\nimport client, sys\nprint('got', client.ask(':'.join(sys.argv[1:]))['argv'])"
    (project.path / project.write("call.py", text)).chmod(0o755)
    how = ["--debug", "--script"] if way == "--debug" else ["-l", way]
    web = service(command=f"{SERVER} family ${{lr}}")
    done = project.run(*how, "./call.py", "+lr=0.1", *web, "--", "${service:web.host}", "${service:web.port}")
    assert "got ['family', '0.1']" in done.out
    assert "[web] loading" in done.out + done.err
    assert "never gets" not in done.err
    assert not [each for each in project.processes() if "server.py" in each.cmdline()]


@pytest.mark.long
def test_the_plugin_runs_services_too(project):
    app(project, "print('got', ask(cfg.url)['argv'])")
    services = [*service("first"), *service(command=f"{SERVER} ${{service:first.host}} ${{HOST}}")]
    done = project.python("app.py", "-m", "hydra/launcher=orchestrate_local", URL, *services)
    assert "got ['127.0.0.1', '127.0.0.1']" in done.out


@pytest.mark.long
def test_resume_may_change_one_setting_of_a_service(project):
    slow = service(command=f"sleep 1; {SERVER}", ready_timeout_s=0.2)
    project.run("-l", *app(project, "return ask(cfg.url)['version']"), *slow, code=1)
    assert "raise hydra.launcher.services.web.ready_timeout_s" in verdict_of(project.jobs()[0])["detail"]
    project.run("resume", "hydra.launcher.services.web.ready_timeout_s=60")
    assert project.jobs()[0]["result"] == "as launched"
