"""`hold`, `--in`, and `-l` inside the user's own allocation."""

import contextlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from harness import ROOT, slurm, wait_for
from keyboard import PROMPT, Shell
from laptop import laptop_in

pytestmark = pytest.mark.cluster

# Each job says which GPUs it had, and when. With `+gate=NAME` it runs until there is such a file.
WHERE = """
began = time.time()
print("up on", os.uname().nodename)
while cfg.get("gate") and cfg.gate not in os.listdir():
    time.sleep(0.1)
time.sleep(cfg.get("nap", 0))
return [os.uname().nodename, os.environ["CUDA_VISIBLE_DEVICES"].split(","), began, time.time()]
"""
SAVES = """
import orchestrate
if "saved" in os.listdir():
    return "resumed"
orchestrate.should_stop()
print("up")
while not orchestrate.should_stop():
    time.sleep(0.1)
open("saved", "w").close()
"""


def hold(project, *args):
    project.run("hold", "--name=dev", *args)
    return project.jobs("dev")[0]["slurm_id"]


def jobs_ever():
    return int(slurm("sbatch", "--parsable", "-o", os.devnull, "--wrap=true"))


@contextlib.contextmanager
def own_allocation(*options):
    id = re.search(r"allocation (\d+)", subprocess.getoutput(" ".join(["salloc", "--no-shell", *options])))[1]
    try:
        yield id
        assert slurm("squeue", "-h", "-j", id, "-o%T") == "RUNNING"
    finally:
        slurm("scancel", id)


def share_no_gpu(jobs):
    for one, other in itertools.combinations([job["result"] for job in jobs], 2):
        are_together = one[2] < other[3] and other[2] < one[3]
        assert not (are_together and one[0] == other[0] and set(one[1]) & set(other[1])), (one, other)


def test_hold_launch_edit_pause_a_rank_and_give_the_nodes_back(project):
    launch = "orchestrate -g --in dev --nodes 2 -n 2 --script paused.py --"
    script = project.path / project.copy("paused.py")
    before = jobs_ever()
    with Shell(project) as shell:
        assert "holding 2 node(s) with 2 GPU(s)" in shell.run("orchestrate hold --name dev --nodes 2 -n 2")
        assert "version 1 has stepped with 43 on node2 GPU 1" in shell.run(f"{launch} nothing")
        keepers = slurm("squeue", "--steps", "-h", "-o%i")

        edited = script.read_text().replace("version 1", "version 2")
        script.write_text(edited.replace(" breakpoint()\n", " breakpoint()  # edited\n"))
        said = shell.run(f"{launch} breakpoint", until="(Pdb) ")
        assert "rank 3 paused at paused.py:16" in said
        assert "paused.py:16 in train: breakpoint()  # edited" in said
        assert "\n43\n" in shell.run("p secret", until="(Pdb) ")
        assert project.jobs("paused")[0]["paused"] == [3]
        assert project.status("dev")["hold"]["jobs"][0]["hosts"] == ["node1", "node2"]
        assert shell.run("continue").count("version 2 has stepped") == 4
        assert shell.status() == 0
        assert project.jobs("paused")[0]["start"]["warm"]
        wait_for(lambda: slurm("squeue", "--steps", "-h", "-o%i") == keepers, "the first launch's keepers to be all")

        assert re.search(r"dev holds 2 node.* 5\dm\d\ds left\n.*given back in (29|30)m", shell.run("orchestrate list"))
        refusal = shell.run("orchestrate -g --in dev -n 4 --script paused.py")
        assert re.search(r"needs 4 rank\(s\) on 4 GPU.* has 2 node\(s\) with 2 GPU", refusal)
        shell.run("orchestrate cancel dev")
        assert "you hold no allocation named 'dev'" in shell.run(f"{launch} nothing")
    assert jobs_ever() == before + 2 + 1  # The test of the request has taken an id too.


def test_launches_take_turns_in_the_users_own_allocation_and_never_end_it(project):
    app = project.app(WHERE)
    with own_allocation("-N2", "--gres=gpu:2") as id:
        args = ["-g", f"--in={id}", "--app", app, "+nap=1", "+n=range(4)"]
        launches = [project.start(*args, "--name=small"), project.start(*args, "--name=large", "-n2")]
        for launch in launches:
            launch.ends()
        jobs = [*project.jobs("small"), *project.jobs("large")]
        share_no_gpu(jobs)
        assert {job["result"][0] for job in jobs} == {"node1", "node2"}
        assert {job["slurm_id"] for job in jobs} == {id}
        project.run("--in", id, "--app", app, "+gate=never", "--detach", "--name=cancelled")
        project.run("cancel", "cancelled")
        project.run("wait", "cancelled", code=1)


@pytest.mark.long
@pytest.mark.parametrize(
    "shell_in",
    [
        "salloc -N1 --gres=gpu:4",
        "salloc -N2 --gres=gpu:4",
        "salloc -N2 --gpus=8",
        "salloc -N2 --ntasks-per-node=4 --gpus-per-task=1",
        "salloc -N2 --gpus-per-node=4 srun -N1 -n1 --pty",
        "srun --gres=gpu:4 --pty",
    ],
)
def test_l_inside_salloc_runs_on_the_allocations_gpus(project, shell_in):
    del project.env["CUDA_VISIBLE_DEVICES"]
    nodes = 2 if "-N2" in shell_in else 1
    app = project.app("print('I am', rank, os.uname().nodename, os.environ['ORCHESTRATE_GPUS'])")
    with Shell(project, *shell_in.split()) as shell:
        shown = shell.run(f"orchestrate -l --nodes {nodes} -n 4 --app {app}")
        expected = {(str(rank), f"node{rank // 4 + 1}", str(rank % 4)) for rank in range(4 * nodes)}
        assert set(re.findall(r"I am (\d) (\w+) (\d)", shown)) == expected, shown
        assert "I am 0 node" in shell.run(f"orchestrate -g --debug --in $SLURM_JOB_ID --app {app}")
        assert "I am 0 node" in shell.run(f"orchestrate --debug --app {app}")
        assert slurm("squeue", "-h", "-o%T") == "RUNNING"


@pytest.mark.long
def test_ctrl_c_ends_a_launch_and_keeps_the_allocation_where_it_resumes(project):
    id = hold(project, "--nodes=2")
    app = project.app(SAVES)
    with Shell(project) as shell:
        shell.run(f"orchestrate -g --in dev --nodes 2 --app {app} +n=0,1", until="rank 1] up")
        shell.type("\x03")
        shell.until(PROMPT)
        assert shell.status() == 130
    assert [job["state"] for job in project.jobs("app")] == ["stopped", "cancelled"]
    project.run("resume", "app")
    assert [(job["result"], job["slurm_id"]) for job in project.jobs("app")] == [("resumed", id)] * 2
    assert "you hold 'dev' already" in project.refused("hold", "--name=dev")
    project.run("cancel", "dev")


@pytest.mark.long
@pytest.mark.parametrize(("end", "holds_end"), [("limit", None), ("preemption", "stopped"), ("cancel", "cancelled")])
def test_at_the_allocations_end_its_jobs_save_and_resume_elsewhere(project, end, holds_end):
    id = hold(project, "--nodes=2", f"hydra.launcher.timeout_min={1 if end == 'limit' else 10}")
    launch = project.start("-g", "--in=dev", "--nodes=2", "--app", project.app(SAVES), "+n=0,1")
    launch.shows("up", count=2)
    if end == "preemption":
        slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", os.devnull, "--wrap", "true")
    elif end == "cancel":
        project.run("cancel", "dev")
    launch.ends(1)
    first, second = project.jobs("app")
    assert (first["state"], first["note"]) == ("stopped", "its allocation ended")
    assert second["state"] == "cancelled"
    assert "before it started" in second["note"]
    if holds_end is None:
        assert re.search("time limit|has ended", project.refused("--in=dev", "--app", "app.py"))
        project.run("cancel", "dev")
    else:
        wait_for(lambda: project.jobs("dev")[0]["state"] == holds_end)
    wait_for(lambda: not slurm("squeue", "-h"))
    assert f"Slurm job {id} has ended or is about to" in project.run("resume", "app").err
    assert [job["result"] for job in project.jobs("app")] == ["resumed"] * 2


@pytest.mark.long
def test_a_hold_ends_when_it_is_idle_but_not_under_a_job_or_the_users_own_step(project):
    id = hold(project, "hydra.launcher.idle_min=0.1")
    project.run("--in=dev", "--app", project.app(WHERE), "+nap=9")
    slurm("srun", f"--jobid={id}", "--overlap", "sleep", "12")
    assert project.jobs("dev")[0]["state"] == "running"
    project.run("wait", "dev")
    assert "after 0.1 min without a job" in project.jobs("dev")[0]["note"]


@pytest.mark.long
def test_ctrl_c_while_hold_waits_withdraws_the_request(project):
    with own_allocation("-N2", "--exclusive"):
        holding = project.start("hold")
        holding.shows("waiting for Slurm")
        assert "has not granted" in project.refused("--in=hold", "--app", project.app("pass"))
        holding.send_signal(signal.SIGINT)
        holding.ends(130)
        assert len(slurm("squeue", "-h").splitlines()) == 1


@pytest.mark.long
def test_torch_stays_loaded_only_while_a_new_interpreter_would_import_the_same(project):
    hold(project)
    text = """
        import os
        {opening}
        import torch
        print("seen", os.environ.get("MINE"), os.environ.get("SOURCED"))
        print("default", torch.get_default_dtype(), torch.backends.cuda.matmul.allow_tf32)
    """
    project.write("env.sh", "export SOURCED=1")

    def keeper_after(*args, opening="", **env):
        project.write("train.py", text.format(opening=opening))
        setup = "hydra.launcher.setup=['source env.sh']"
        done = project.run("--in=dev", "--script", "train.py", setup, *args, env=env)
        assert project.jobs()[0]["start"]["warm"], project.jobs()[0]["start"]
        steps = wait_for(
            lambda: (found := slurm("squeue", "--steps", "-h", "-o%i").split()) and len(found) == 2 and found
        )
        return done.out, steps[0]

    _, first = keeper_after()
    project.write("env.sh", "export SOURCED=2")
    out, same = keeper_after(MINE="x")
    assert "seen x 2" in out
    assert same == first

    out, second = keeper_after(TORCH_ALLOW_TF32_CUBLAS_OVERRIDE="1")
    assert "float32 True" in out
    assert second != first
    out, third = keeper_after(opening="os.environ['PYTORCH_ALLOC_CONF'] = 'expandable_segments:True'")
    assert "float32 False" in out
    assert third != second

    # torch imports this package if it is there. Someone edits it in place, as with `pip install -e`.
    with tempfile.TemporaryDirectory() as top:
        library = Path(top, "site-packages/dill.py")
        library.parent.mkdir()
        folder = str(library.parent)
        library.write_text("EDITION = 1\ndef extend(*_, **__): pass\n")
        opening = "import torch, dill; print('edition', dill.EDITION)"
        _, fourth = keeper_after(opening=opening, PYTHONPATH=folder)
        assert keeper_after(opening=opening, PYTHONPATH=folder)[1] == fourth
        library.write_text(library.read_text().replace("1", "22"))
        out, fifth = keeper_after(opening=opening, PYTHONPATH=folder)
        assert "edition 22" in out
        assert fifth != fourth
    project.run("cancel", "dev")


@pytest.mark.long
def test_a_failed_setup_line_fails_the_job_in_its_own_words_and_keeps_the_allocation(project):
    hold(project)
    app = project.app(WHERE)
    done = project.run("--in=dev", "--app", app, "hydra.launcher.setup=['echo loading','module load nope']", code=1)
    assert "a setup line failed: module load nope" in done.err
    project.run("--in=dev", "--app", app)
    assert "srun_args would be lost" in project.refused("--in=dev", "--app", app, "hydra.launcher.srun_args=[-l]")
    project.run("cancel", "dev")


@pytest.mark.long
def test_an_ordinary_job_takes_no_launches_and_its_ranks_can_be_attached_to(project):
    app = project.app("value = 40 + rank\nif rank == 1:\n    breakpoint()\nreturn value")
    launch = project.start("-g", "--nodes=2", "--app", app, "+n=0,1", "hydra.launcher.array_parallelism=1")
    for number in range(2):
        launch.shows(f"job {number}: rank 1 paused")
        id = slurm("squeue", "-h", "-tR", "-o%A").split()[0]
        assert "takes no launches" in project.refused("--in", id, "--app", app, "--name=other")
        with project.start("attach", "app", stdin=subprocess.PIPE) as attach:
            attach.stdin.write(b"p value\nc\n")
            attach.stdin.close()
            assert "(Pdb) 41" in attach.ends().out
    launch.ends()


@pytest.mark.long
def test_a_restart_a_service_on_its_own_node_a_search_and_a_stage_run_in_a_hold(project):
    hold(project, "--nodes=2", "-n2")
    crashes = "if rank == 1 and os.environ['TORCHELASTIC_RESTART_COUNT'] == '0':\n    os._exit(3)\ntime.sleep(1)"
    project.run("--in=dev", "--nodes=2", "--app", project.app(crashes), "hydra.launcher.max_restarts=1")
    assert project.jobs()[0]["attempts"] == 2

    command = f"'echo GPU $CUDA_VISIBLE_DEVICES; exec {sys.executable} -m http.server --bind $HOST $PORT'"
    service = [f"+hydra.launcher.services.web.{key}" for key in (f"command={command}", "nodes=1", "gpus=2")]
    asks = project.app(
        "import urllib.request as r\nreturn [r.urlopen('http://' + cfg.at).status, cfg.at, os.uname()[1]]"
    )
    assert "GPU 0,1" in project.run("--in=dev", "--app", asks, "+at=${service:web}", *service).out
    status, address, ranks_node = project.jobs()[0]["result"]
    (other_node,) = {"node1", "node2"} - {ranks_node}
    assert status == 200
    assert f"NodeAddr={address.split(':')[0]} " in slurm("scontrol", "show", "node", other_node)

    app = project.app("return cfg.x")
    project.run("--in=dev", "--app", app, "--name=search", "--search=5", "--maximize=result", "+x=range(9)", "--detach")
    project.run("--in=dev", "--app", app, "--name=stage", "--after=search", "+x=1")
    assert [job["state"] for job in project.jobs("search")] == ["completed"] * 5
    assert len(slurm("squeue", "-h").splitlines()) == 1
    project.run("cancel", "dev")


@pytest.mark.long
def test_nodes_with_unequal_gpus_and_the_launchs_own_limits(project):
    app = project.app("import resource\nreturn resource.getrlimit(resource.RLIMIT_NOFILE)[0]")
    with own_allocation("-N2", "--gpus=3") as id:
        for limit in (777, 888):
            line = f"ulimit -Sn {limit}; {sys.executable} {ROOT}/launch.py --in {id} --nodes 2 --app {app}"
            project.spawn("bash", "-c", line).ends()
            assert project.jobs()[0]["result"] == limit


@pytest.mark.long
def test_a_hold_is_no_program_and_ends_with_its_folder(project):
    hold(project)
    app = project.app("pass")
    for command in (["stacks", "dev"], ["logs", "dev"], ["-g", "--into=dev", "+a=1"], ["-l", "--from=dev/0"]):
        assert "is a hold, and runs no program" in project.refused(*command)
    assert "hide the hold" in project.refused("--in=dev", "--name=dev", "--app", app)
    assert "has not ended" in project.refused("resume", "dev")
    shutil.rmtree(project.path / "outputs")
    wait_for(lambda: not slurm("squeue", "-h"), "the hold to end")


@pytest.mark.long
def test_nothing_stays_in_the_users_allocation_when_the_srun_in_the_background_is_killed(project):
    with own_allocation("-N1") as id:
        project.run("--in", id, "--app", project.app("pass"))
        next(each for each in project.processes() if each.cmdline()[0] == "srun" and "held" in each.cmdline()).kill()
        project.is_left_clean(timeout=120)


@pytest.mark.long
def test_the_api_holds_launches_and_gives_back(project):
    project.app(WHERE)
    script = """
        import json, orchestrate
        held = orchestrate.hold(["nodes=2"], name="dev")
        runs = [orchestrate.launch(["+nap=2"], app="app.py", inside=inside) for inside in (held, "dev")]
        print(json.dumps([run.wait().jobs[0].result[0] for run in runs]))
        held.cancel().wait()
    """
    done = project.python(project.write("driver.py", script), env={"PYTHONPATH": str(ROOT)})
    assert set(json.loads(done.out)) <= {"node1", "node2"}


@pytest.mark.long
def test_from_a_laptop(project, tmp_path):
    with laptop_in(tmp_path) as laptop:
        laptop.git("init", "-q")
        on = f"--on=box:{project.path}"
        app = laptop.app("value = 40 + rank\nif rank == 1:\n    breakpoint()\n    1 / cfg.by")
        assert "holding 2 node(s)" in laptop.run("hold", "--name=dev", "--nodes=2", on).err
        launch = laptop.start("-g", "--in=dev", on, "--nodes=2", "--app", app, "+by=1")
        launch.shows("rank 1 paused")
        assert "runs on node1, node2" in laptop.run("status", "dev").out
        with laptop.start("attach", stdin=subprocess.PIPE) as attach:
            attach.stdin.write(b"p value\nc\n")
            attach.stdin.close()
            assert "(Pdb) 41" in attach.ends().out
        launch.ends()
        with laptop.start(
            "--debug", "--in=dev", on, "--nodes=2", "--app", app, "+by=0", stdin=subprocess.PIPE
        ) as debug:
            debug.stdin.write(b"c\np cfg.by, value\n")
            debug.stdin.close()
            assert "(Pdb) (0, 41)" in debug.ends(1).out
        laptop.run("cancel", "dev")
