import itertools
import os
import re
import sys
from collections import Counter

import pytest
from harness import lab, slurm, wait_for

pytestmark = pytest.mark.cluster
ONE_GPU = "hydra.launcher.gpus_per_node=1"
# It counts to `steps`, and keeps its count at a stop. Until there is a file `go`, the count stands still.
COUNTS = """
    saved = pathlib.Path(hydra.core.hydra_config.HydraConfig.get().runtime.output_dir, "count")
    count = int(saved.read_text()) if saved.name in os.listdir(saved.parent) else 0
    print("up", cfg.n, "from", count)
    while count < cfg.get("steps", 1):
        if orchestrate.should_stop():
            return saved.write_text(str(count))
        time.sleep(0.1)
        count += "go" in os.listdir()
    return count
"""


def keys(**settings):
    return [f"hydra.launcher.{key}={value}" for key, value in settings.items()]


def counting(project, *args, **settings):
    return ["-g", "--app", project.app(COUNTS, "import orchestrate, pathlib"), *args, *keys(**settings)]


def allocations():
    return dict(line.split() for line in slurm("squeue", "-h", "-p", "low", "-o", "%i %T").splitlines())


def test_two_allocations_share_out_a_sweep_and_a_crash_spares_the_neighbours(project):
    body = """
        began = time.time()
        print("up")
        while "go" not in os.listdir():
            time.sleep(0.1)
        if cfg.n == 2:
            os.kill(os.getpid(), 9)
        return [os.uname().nodename + os.environ["CUDA_VISIBLE_DEVICES"], began, time.time(), os.getenv("SLURM_JOB_ID")]
    """
    sweep = ["+n=range(10)", ONE_GPU, *keys(pack=4, jobs_per_gpu=2, array_parallelism=6)]
    launch = project.start("-g", "--app", project.app(body), *sweep)
    launch.shows("up", 6)
    assert sorted(re.findall(r"(\d+) gres.gpu.(\d+)", slurm("squeue", "-h", "-o", "%C %b"))) == [("2", "1"), ("4", "2")]
    assert Counter(job["state"] for job in project.jobs()) == {"running": 6, "pending": 4}
    assert "app.py" in project.run("stacks", "--job=1").out
    project.run("cancel", "--job=0,9")
    project.write("go", "")
    assert "rank 0 (node" in launch.ends(1).err
    jobs = project.jobs()
    assert [job["state"] for job in jobs] == ["cancelled", "completed", "failed", *["completed"] * 6, "cancelled"]
    assert [job["attempts"] for job in jobs] == [1] * 9 + [0]
    assert len({job["slurm_id"] for job in jobs[:9]}) == 2
    results = [job["result"] for job in jobs if job["result"]]
    for gpu, began, _, slurm_job in results:
        assert sum(other[0] == gpu and other[1] <= began < other[2] for other in results) <= 2
        assert not slurm_job


def test_the_jobs_of_a_preempted_allocation_save_and_go_on_without_using_a_retry(project):
    project.run(*counting(project, "+n=range(3)", "--detach", pack=2, array_parallelism=2, max_restarts=0))
    follower = project.start("logs", "-f")
    follower.shows("up", 2)
    slurm("sbatch", "-p", "high", "-N2", "--exclusive", "-o", "/dev/null", "--wrap", "true")
    follower.shows("was cut short by the end of its allocation", 2)
    project.write("go", "")
    follower.ends()
    assert [(job["result"], job["attempts"]) for job in project.jobs()] == [(1, 2), (1, 2), (1, 1)]


@pytest.mark.long
def test_an_allocation_whose_jobs_are_cancelled_while_it_is_preempted_does_not_come_back(project):
    script = """
        import os, signal, time
        signal.signal(signal.SIGTERM, lambda *_: print("told"))
        print("up")
        while "go" not in os.listdir():
            time.sleep(0.1)
    """
    launch = project.start("-g", "--script", project.write("s.py", script), *keys(pack=2))
    launch.shows("] up")
    (id,) = allocations()
    slurm("scontrol", "requeuehold", id)  # As after a preemption, it cannot start again at once.
    launch.shows("] told")
    cancel = project.start("cancel")
    wait_for(lambda: "JobState=CANCELLED" in slurm("scontrol", "show", "job", id) or not allocations(), "its end", 40)
    project.write("go", "")
    cancel.ends()
    launch.ends(1)


@pytest.mark.long
def test_spare_allocations_are_withdrawn_and_a_failing_one_is_not_submitted_again(project):
    project.write("go", "")
    whole_node = "+hydra.launcher.additional_parameters.exclusive=true"
    project.run(*counting(project, "+n=range(6)", whole_node, pack=2, exclude="node2"))
    (used,) = {job["slurm_id"] for job in project.jobs()}
    wait_for(lambda: not allocations(), "the queue to empty")
    others = f"{int(used) + 1},{int(used) + 2}"
    wait_for(lambda: slurm("sacct", "-nPX", "-o", "NodeList", "-j", others).splitlines() == ["None assigned"] * 2)

    said = project.run(*counting(project, "+n=0,1", pack=2, setup="[no-such-module]"), code=1).err
    assert "a setup line failed: no-such-module" in said
    assert "job 1 failed in the same way" in said
    assert "lower hydra.launcher.pack" in project.refused(*counting(project, "+n=0", ONE_GPU, pack=5))


@pytest.mark.long
def test_after_scancel_another_allocation_goes_on_and_without_one_the_jobs_are_cancelled(project):
    launch = project.start(*counting(project, "+n=range(4)", pack=2))
    launch.shows("up", 4)
    first, second = allocations()
    slurm("scancel", first)
    launch.shows("was cut short", 2)
    project.run("cancel", "--job", str(next(job["number"] for job in project.jobs() if job["state"] == "running")))
    launch.shows("up", 5)
    slurm("scancel", second)
    launch.ends(1)
    assert {job["state"] for job in project.jobs()} == {"cancelled"}
    project.write("go", "")
    project.run("resume")
    assert [job["result"] for job in project.jobs()] == [1] * 4


@pytest.mark.long
def test_the_allocations_time_limit_is_not_the_jobs(project):
    project.write("go", "")
    both = {"pack": 2, "array_parallelism": 2, "pack_timeout_min": 1}
    unlimited = project.start(*counting(project, "--name=a", "+n=0", "+steps=600", **both))
    limited = project.start(*counting(project, "--name=b", "+n=range(5)", "+steps=120", timeout_min=0.7, **both))
    too_long = project.start(*counting(project, "--name=c", "+n=0", "+steps=9999", timeout_min=0.2, **both))
    never_saves = project.start("-g", "--name=d", "--app", project.app("time.sleep(600)", name="d.py"), *keys(**both))
    never_saves.ends(1)
    given_up = project.jobs("d")[0]["slurm_id"]
    wait_for(lambda: given_up not in allocations(), "the allocation to be withdrawn", 20)
    assert "JobState=CANCELLED" in slurm("scontrol", "show", "job", given_up)
    unlimited.ends()
    limited.ends()
    too_long.ends(1)
    assert [(job["result"], job["attempts"]) for job in project.jobs("a")] == [(600, 2)]
    assert [(job["result"], job["attempts"]) for job in project.jobs("b")] == [(120, 1)] * 5
    assert [(job["state"], job["attempts"]) for job in project.jobs("c")] == [("stopped", 1)]
    assert [(job["failure"]["kind"], job["attempts"]) for job in project.jobs("d")] == [("timeout", 1)]


@pytest.mark.long
def test_the_jobs_of_a_dead_node_go_on_elsewhere(project):
    launch = project.start(*counting(project, "+n=range(8)", ONE_GPU, pack=4))
    launch.shows("up", 8)
    lab("crash", "node2")
    try:
        project.write("go", "")
        launch.ends()
    finally:
        lab("revive", "node2")
    assert sorted((job["result"], job["attempts"]) for job in project.jobs()) == [(1, 1)] * 4 + [(1, 2)] * 4


@pytest.mark.long
def test_a_search_and_a_growing_run_keep_their_allocation(project):
    app = project.app("return cfg.x", name="trial.py")
    project.run("-g", "--app", app, "+x=interval(0,1)", "--search=7", "--maximize=result", *keys(pack=2))
    assert len(project.jobs()) == 7
    assert len({job["slurm_id"] for job in project.jobs()}) == 1

    project.run(*counting(project, "--name=grows", "+n=0", "--detach", pack=2, snapshot="false"))
    wait_for(lambda: project.jobs("grows")[0]["state"] == "running")
    more = project.start("-g", "--into=grows", "+n=0,1")
    other_shell = project.start("-g", "--into=grows", "+n=2", env={"SOMETHING": "else"})
    more.shows("up")
    other_shell.shows("up")
    ids = {job["overrides"][0]: job["slurm_id"] for job in project.jobs("grows")}
    assert ids["+n=0"] == ids["+n=1"] != ids["+n=2"]
    project.write("go", "")
    more.ends()
    other_shell.ends()


@pytest.mark.long
def test_different_resources_take_turns_within_the_sites_cap_and_the_runs_parallelism(project):
    app = project.app("began = time.time()\ntime.sleep(1)\nreturn [os.environ['WORLD_SIZE'], began, time.time()]")
    sweep = ["+n=1,2,3", "+seed=0,1", *keys(tasks_per_node="${oc.select:n,1}", pack=2, array_parallelism=2)]
    project.python(app, "-m", "hydra/launcher=orchestrate_slurm", *sweep, *keys(qos="small"))
    jobs = project.jobs()
    assert [len(list(same)) for _, same in itertools.groupby(job["slurm_id"] for job in jobs)] == [2, 2, 2]
    assert [job["result"][0] for job in jobs] == list("112233")


WARM = """
    dist.init_process_group("gloo")
    restart = os.environ["TORCHELASTIC_RESTART_COUNT"]
    print("facts", restart, "torch._dynamo" in sys.modules, os.environ["SLURM_PROCID"], os.environ["SLURM_LOCALID"],
          os.environ["CUDA_VISIBLE_DEVICES"], psutil.Process().parent().ppid(), os.getpid(), sys.stdin.read() == "")
    dist.barrier()
    assert (restart, rank) != ("0", 3), "bad batch"
    if (restart, rank) == ("1", 1) and cfg.kills_guard:
        os.kill(os.getppid(), 9)
    dist.barrier()
"""


def warm_facts(project, *args):
    app = project.app(WARM, "import psutil\nimport torch.distributed as dist")
    done = project.run("-g", "-n2", "--app", app, *keys(max_restarts=2, gpus_per_node=2, gpu_visibility="own"), *args)
    return done, sorted(line.split("facts ")[1].split() for line in done.out.splitlines() if "facts" in line)


def test_a_restart_is_forked_from_the_one_import_on_each_node(project):
    done, facts = warm_facts(project, "--nodes=2", "+kills_guard=false")
    assert [row[:5] for row in facts] == [[a, "True", str(r), str(r % 2), str(r % 2)] for a in "01" for r in range(4)]
    assert len({row[5] for row in facts}) == 2
    assert {row[7] for row in facts} == {"True"}
    assert "rank 3 (node2, GPU 1) raised AssertionError: bad batch" in done.err
    id = project.jobs()[0]["slurm_id"]
    wait_for(lambda: slurm("sacct", "-nP", "-o", "State", "-j", id).split() == ["COMPLETED"] * 3)


@pytest.mark.long
def test_a_lost_guard_is_named_and_the_next_attempt_has_new_keepers(project):
    done, facts = warm_facts(project, "--nodes=2", "+kills_guard=true")
    assert len(facts) == 12
    assert len({row[5] for row in facts}) == 4
    assert "rank 1 (node1, GPU 1) was lost" in done.err


@pytest.mark.long
@pytest.mark.parametrize("key", ["warm_start=false", "wrapper=nice", "srun_args=['--cpu-bind=none']"])
def test_the_keys_that_concern_a_tasks_start_keep_their_meaning(project, key):
    project.env["PATH"] = f"{os.path.dirname(sys.executable)}:{os.environ['PATH']}"  # A wrapper runs its `python`.
    _, facts = warm_facts(project, "--nodes=2", "+kills_guard=false", f"hydra.launcher.{key}")
    assert {row[1] for row in facts} == {str("srun_args" in key)}
    assert len({row[5] for row in facts}) == 4  # A cold guard's parent is the step's daemon, one a node and attempt.


@pytest.mark.long
def test_an_allocation_leaves_a_node_whose_gpu_has_failed(project):
    fault = "RuntimeError('CUDA error: uncorrectable ECC error encountered')"
    body = f"if os.environ['SLURMD_NODENAME'] == 'node1':\n    raise {fault}"
    project.run("-g", "--app", project.app(body), "+n=range(5)", ONE_GPU, *keys(pack=1, array_parallelism=1), code=1)
    assert [job["state"] for job in project.jobs()] == ["failed", *["completed"] * 4]
    only_node = keys(pack=1, array_parallelism=1, exclude="node2")
    assert "no other node" in project.run("-g", "--app=app.py", "+n=range(3)", ONE_GPU, *only_node, code=1).err
    assert [job["attempts"] for job in project.jobs()] == [1, 0, 0]


@pytest.mark.long
def test_the_api_a_wrapper_a_profile_and_a_later_stage_work_on_packed_jobs(project):
    project.app(
        "print('up', os.environ['WRAPPED'])\nwhile 'go' not in os.listdir():\n    time.sleep(0.1)\nreturn cfg.n"
    )
    overrides = ["+n=0,1,2", *keys(pack=2, wrapper="'env WRAPPED=yes'", python=sys.executable)]
    project.python("-c", f"import orchestrate; orchestrate.launch({overrides}, 'slurm', app='app.py', name='first')")
    second = project.start("-g", "--app=app.py", "--name=second", "--each=first", "+n=${parent:n}", *overrides[1:])
    follower = project.start("logs", "-f", "first")
    follower.shows("up yes", 3)
    assert "app.py" in project.run("profile", "first", "--job=0", "--seconds=1").out
    project.write("go", "")
    follower.ends()
    second.ends()
    assert [job["result"] for job in project.jobs("second")] == [0, 1, 2]


@pytest.mark.long
def test_a_killed_allocation_fails_only_the_jobs_that_it_ran_and_says_why(project):
    script = project.write("s.py", "import os, time\nprint('up')\nwhile not os.path.exists('go'): time.sleep(0.1)")
    keys = ["hydra.launcher.pack=2", "hydra.launcher.array_parallelism=2", "+n=range(4)"]
    launch = project.start("-g", "--script", script, *keys, "--", "${n}", "${job_dir}")
    launch.shows("up", 2)
    in_pool = [process for process in project.processes() if process.cmdline()[3:4] == ["pool"]]
    min(in_pool, key=lambda process: process.create_time()).kill()
    launch.ends(1)
    jobs = project.jobs()
    assert [job["state"] for job in jobs[2:]] == ["cancelled"] * 2
    for job in jobs[2:]:
        assert "was waiting for a slot when the process that ran the jobs of Slurm job" in job["note"]
    assert "completed" not in [job["state"] for job in jobs]
    project.write("go", "")
    project.run("resume")
