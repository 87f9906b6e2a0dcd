"""What a job sees of a project that has changed since its launch, and where its outputs go."""

import os
import sys

import pytest
from harness import log_of, stand_in_gpus, wait_for

PYTHON = sys.executable
# Job 0 of each sweep only waits, so that the others start after the changes.
GATE = "import os, time\nwhile not os.path.exists('go'):\n    time.sleep(0.02)\n"
OWN_GATE = "import os\nopen(f'waiting.{os.getpid()}', 'w')\n" + GATE.replace("'go'", "'go-' + os.environ['RUN']")
BEFORE = {
    "model.py": "V = 'old'",
    "gone/__init__.py": "",
    "gone/part.py": "V = 'old'",
    "tools/show.py": "import sys\nprint('old', __name__, __spec__, __file__, sys.path[0], *sys.argv)",
    "uses_model.py": "import model\nprint(model.V)",
    "spawns.py": """
        import multiprocessing
        def get():
            return 'old'
        if __name__ == '__main__':
            with multiprocessing.get_context('spawn').Pool(1) as pool:
                print(pool.apply(get))
    """,
    "raises.py": "raise ValueError('old')",
    "params.yaml": "old",
    "conf/a.yaml": "old",
    "hparams/a.json": "old",
    "env.sh": "V=old",
    "gone.sh": "V=old",
    "inner.sh": "echo old",
    "table.cfg": "old",
    "vocab.json": "old",
    "shared.json": "old",
    "ignored.py": "V = 'old'",
    "isolated.py": "print('old')",
    "generated.yaml": "old",
    "rewritten.yaml": "as launched",
}
DELETED = ["gone/__init__.py", "gone/part.py", "gone.sh", "conf/a.yaml"]
SEES_OLD = {
    "import": "python -c 'import model; print(model.V)'",
    "deleted package": "python -c 'import gone.part; print(gone.part.V)'",
    "module": "python -m uses_model",
    "own PYTHONPATH": "cd tools\nexport PYTHONPATH=..\npython -c 'import model; print(model.V)'",
    "from another folder": "cd tools\npython ../uses_model.py",
    "script from its own path": 'cd /\npython "$(dirname "$0")/uses_model.py"',
    "spawned worker": "python spawns.py",
    "runpy": """python -c 'import runpy; print(runpy.run_path("model.py")["V"])'""",
    "copied": """python -c 'import shutil, sys; print(open(shutil.copy("params.yaml", sys.argv[1])).read())' "$2" """,
    "copied tree": """python -c 'import shutil, sys; shutil.copytree("conf", sys.argv[1] + "/c")' "$2"\ncat "$2"/c/*""",
    "descriptor": """python -c 'import os; print(os.read(os.open("params.yaml", 0), 9).decode())'""",
    "walk": """python -c 'import os; print(*(open(f"{t}/{n}").read() for t, _, ns in os.walk("conf") for n in ns))'""",
    "folder of JSON": """python -c 'print(open("hparams/a.json").read())'""",
    "added module": 'python -c \'import colorsys; print(getattr(colorsys, "V", "old"))\'',
    "traceback": "python raises.py 2>&1 | grep -o 'raise.*old' | grep -o old",
    "tee": "python uses_model.py | tee /dev/null",
}
SEES_ITS_OWN = {
    "redirected": """echo own > generated.yaml\npython -c 'print(open("generated.yaml").read())'""",
    "by sed": """F=rewritten.yaml\nsed -i s/as.launched/own/ "$F"\npython -c 'print(open("rewritten.yaml").read())'""",
    "new module": """python -c 'open("made.py", "w").write("V = \\"own\\"")'\npython -c 'import made; print(made.V)'""",
}
FAILS = {
    "source": (". ./env.sh\necho $V", "env.sh"),
    "optional source": ("[ -f gone.sh ] && . ./gone.sh\necho $V", "gone.sh"),
    "edited by sed": ("""python -c 'import os; os.system("sed -i s/x/y/ params.yaml")'""", "params.yaml"),
    "inner script": ("sh inner.sh", "inner.sh"),
    "computed name": ("cat $(echo elbat | rev).$(echo gfc | rev)", "table.cfg"),
    "isolated": ("python -I isolated.py", "isolated.py"),
    "compiled code": ("python native.py vocab.json", "vocab.json"),
    "ignored": ("python -c 'try: import ignored\nexcept Exception: pass'", "ignored.py"),
    "stale update": ("""python -c 'old = open("shared.json").read(); open("shared.json", "w")'""", "shared.json"),
}
NATIVE = """
    import ctypes, sys
    libc = ctypes.CDLL(None)
    libc.read(libc.open(sys.argv[1].encode(), 0), ctypes.create_string_buffer(9), 9)
"""


def write_script(project, name, body):
    project.write(name, f"#!/bin/bash\n{body}\n")
    (project.path / name).chmod(0o755)


@pytest.fixture(scope="module")
def after_changes(shared_project):
    """Each case is a branch of a shell script. Those that run programs which we do not know have a second one."""
    project = shared_project
    project.env |= stand_in_gpus(3)
    project.env["PATH"] = f"{os.path.dirname(PYTHON)}:{project.env['PATH']}"
    for name, text in BEFORE.items() | {"native.py": NATIVE, "gate.py": OWN_GATE, ".gitignore": "ignored.py"}.items():
        project.write(name, text)
    gate = {"gate": "python gate.py"}
    runs = {}
    runs["run"] = gate | {"main": "python tools/show.py a"} | SEES_OLD | SEES_ITS_OWN
    runs["fails"] = gate | {name: body for name, (body, _) in FAILS.items() if name != "optional source"}
    runs["optional"] = {"optional source": f"python gate.py\n{FAILS['optional source'][0]}"}
    for run, cases in runs.items():
        branches = "".join(f"{number})\n{body}\n;;\n" for number, body in enumerate(cases.values()))
        write_script(project, f"{run}.sh", f"export RUN={run}\ncase $1 in\n{branches}esac")
        sweep = [f"+case=range({len(cases)})", "hydra.launcher.array_parallelism=1"]
        project.run("-l", "--detach", "--exec", f"./{run}.sh", *sweep, "--", "${case}", "${job_dir}")
    wait_for(lambda: len(list(project.path.glob("waiting.*"))) == len(runs))
    for name in [*BEFORE, "run.sh"]:
        (project.path / name).write_text((project.path / name).read_text().replace("old", "NEW"))
    for name in DELETED:
        (project.path / name).unlink()
    (project.path / "gone").rmdir()
    for name in ("colorsys.py", "conf/b.yaml"):
        project.write(name, "V = 'NEW'")
    for run in runs:  # One at a time, as a guard cannot tell its own job's reads from those of another's shell.
        project.write(f"go-{run}", "")
        project.run("wait", run, code=None)
    return {case: job for run, cases in runs.items() for case, job in zip(cases, project.jobs(run), strict=True)}


@pytest.mark.parametrize("case", [*SEES_OLD, *SEES_ITS_OWN])
def test_python_sees_the_project_as_it_was_but_for_the_jobs_own_files(after_changes, case):
    job = after_changes[case]
    assert job["failure"] is None, log_of(job, "rank0.err")
    assert log_of(job, "rank0.out").strip() == ("old" if case in SEES_OLD else "own")


def test_a_changed_script_has_the_globals_and_the_path_of_plain_python(after_changes, shared_project):
    plain = shared_project.python("tools/show.py", "a").out
    assert log_of(after_changes["main"], "rank0.out") == plain.replace("NEW", "old")


@pytest.mark.parametrize("case", FAILS)
def test_a_job_that_cannot_be_shown_the_old_file_fails_and_names_it(after_changes, case):
    assert after_changes[case]["state"] == "failed"
    assert FAILS[case][1] in after_changes[case]["failure"]["message"]


def test_a_newer_file_is_not_overwritten_from_an_older_copy(after_changes, shared_project):
    assert (shared_project.path / "shared.json").read_text() == "NEW"


@pytest.mark.parametrize("way", ["--script", "--exec"])
def test_a_path_from_the_programs_own_file_lies_in_the_project(project, way):
    project.write("lib/paths.py", "import pathlib\nDATA = pathlib.Path(__file__).resolve().parent.parent / 'data'")
    project.write("train.py", "from lib.paths import DATA\nDATA.mkdir(exist_ok=True)\nprint(DATA)")
    write_script(project, "run.sh", f'cd "$(dirname "${{BASH_SOURCE[0]}}")"\n{PYTHON} train.py\ntouch made')
    done = project.run("-l", way, "train.py" if way == "--script" else "./run.sh", "hydra.launcher.snapshot=true")
    assert done.out == f"[rank 0] {project.path}/data\n"
    assert (project.path / "data").is_dir()
    assert (project.path / "made").exists() == (way == "--exec")


@pytest.mark.long
def test_a_sweep_and_its_stage_share_a_file_of_results_that_was_there_before(project):
    project.write("results.json", "")
    project.write("train.py", GATE + "seen = open('results.json').read()\nopen('results.json', 'w').write(seen + 'x')")
    launch = ["-l", "--detach", "--script", "train.py", "+n=0,1", "hydra.launcher.array_parallelism=1"]
    project.run(*launch, "--name=first")
    project.run(*launch, "--name=second", "--after=first")
    project.write("go", "")
    project.run("wait", "second")
    assert (project.path / "results.json").read_text() == "xxxx"
    assert [job["warnings"] for job in project.jobs("second")] == [[], []]


def test_a_tools_result_is_read_although_the_run_before_has_left_one(project):
    project.write("result.json", "before")
    tool = "subprocess.run(['awk', 'BEGIN { printf 7 >\"res\" \"ult.json\" }'])"
    project.write("train.py", f"import subprocess\n{tool}\nprint(open('result.json').read())")
    assert project.run("-l", "--script", "train.py").out == "[rank 0] 7\n"


@pytest.mark.long
def test_a_config_that_the_shell_makes_under_a_computed_name_is_found(project):
    python = f"{PYTHON} -c 'import sys; print(open(sys.argv[1]).read(), end=str())' made_$n.yaml"
    write_script(project, "run.sh", f"for n in 1 2 3; do\ncat > made_$n.yaml <<< $n\n{python}\ndone")
    assert project.run("-l", "--exec", "./run.sh").out.split()[2::3] == ["1", "2", "3"]


@pytest.mark.long
def test_an_edit_and_a_new_launch_leave_a_running_shell_script_alone(project):
    project.write("env.sh", "V=old")
    project.write("model.py", "V = 'old'")
    project.write("train.py", f"print('started', flush=True)\n{GATE}import model\nprint(model.V)")
    write_script(project, "run.sh", f". ./env.sh\n{PYTHON} train.py\necho $V")
    launch = project.start("-l", "--exec", "./run.sh")
    launch.shows("started")
    for name in ("model.py", "env.sh", "run.sh"):
        (project.path / name).write_text("V='NEW'")
    project.run("-l", "--script", project.write("other.py", ""), env={"ORCHESTRATE_LEASE_DIR": f"{project.path}/.2"})
    project.write("go", "")
    assert launch.ends().out.split()[-4:] == ["old", "[rank", "0]", "old"]


@pytest.mark.long
def test_resume_gives_todays_code_a_snapshot_of_its_own(project):
    project.write("model.py", "raise SystemExit(1)")
    project.write("train.py", GATE + "import model")
    project.write("go", "")
    project.run("-l", "--script", "train.py", "+n=0,1", "hydra.launcher.array_parallelism=1", code=1)
    (project.path / "go").unlink()
    project.write("model.py", "print('fixed')")
    project.run("resume", "--job=1", "--current-code", "--detach")
    project.write("model.py", "print('edited')")
    project.write("go", "")
    assert "fixed" in project.run("logs", "-f", "--job=1", code=None).out
    assert "+print('fixed')" in project.run("diff", "train/0", "train/1").out


@pytest.mark.long
def test_a_library_behind_a_link_is_in_the_snapshot(project, tmp_path):
    (tmp_path / "common").mkdir()
    (tmp_path / "common/__init__.py").write_text("V = 'old'")
    (project.path / "common").symlink_to(tmp_path / "common")
    project.run("-l", "--detach", "--script", project.write("train.py", GATE + "import common\nprint(common.V)"))
    (tmp_path / "common/__init__.py").write_text("V = 'NEW'")
    project.write("go", "")
    assert project.run("logs", "-f").out == "[rank 0] old\n"


@pytest.mark.long
def test_a_python_of_the_job_keeps_its_own_sitecustomize(project):
    project.write("site/sitecustomize.py", "import builtins\nbuiltins.MARK = 'customized'")
    write_script(project, "run.sh", f"PYTHONPATH=site {PYTHON} -c 'import sys; print(MARK, sys.path[1])'")
    assert project.run("-l", "--exec", "./run.sh").out == f"[rank 0] customized {project.path}/site\n"


@pytest.mark.parametrize("way", ["--script", "--exec"])
@pytest.mark.long
def test_a_job_may_ask_git_about_a_project_that_has_changed(project, way):
    project.write("notes.yaml", "old")
    project.write("train.py", GATE + "import subprocess\nsubprocess.run(['git', 'diff'])")
    write_script(project, "run.sh", f"{PYTHON} train.py\ngit status --short")
    for words in (["init"], ["add", "notes.yaml"]):
        project.spawn("git", *words).ends()
    project.run("-l", "--detach", way, "train.py" if way == "--script" else "./run.sh")
    project.write("notes.yaml", "NEW")
    project.write("go", "")
    assert "+NEW" in project.run("logs", "-f").out


def test_compiled_code_may_save_over_the_last_runs_model_and_load_it(project):
    text = """
        import ctypes, sys
        libc, path = ctypes.CDLL(None), sys.argv[1].encode()
        libc.write(libc.open(path, 0o1001), b"own", 3)
        libc.read(libc.open(path, 0), buffer := ctypes.create_string_buffer(9), 9)
        print(buffer.value.decode(), flush=True)
    """
    project.write("model.json", "before")
    assert project.run("-l", "--script", project.write("train.py", text), "--", "model.json").out == "[rank 0] own\n"


@pytest.mark.parametrize("kind", ["too large", "another project"])
@pytest.mark.long
def test_a_job_fails_for_an_edit_of_code_that_has_no_copy(project, tmp_path, kind):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/setup.py").write_text("#" * 2000)
    (tmp_path / "other/layers.py").write_text("V = 'old'")
    project.write("train.py", GATE + "import sys\nsys.path.append('../other')\nimport layers")
    env = {"PYTHONPATH": str(tmp_path / "other")} if kind == "too large" else {}
    project.run("-l", "--detach", "--script", "train.py", "hydra.launcher.snapshot_max_mb=0.001", env=env)
    (tmp_path / "other/layers.py").write_text("V = 'NEW'")
    project.write("go", "")
    assert "layers.py has changed" in project.run("wait", code=1).err


@pytest.mark.long
def test_a_stage_keeps_the_configs_of_its_search_path(project, tmp_path):
    (tmp_path / "shared/db").mkdir(parents=True)
    (tmp_path / "shared/db/a.yaml").write_text("v: old")
    project.write("conf/config.yaml", f"defaults: [{{db: a}}]\nhydra: {{searchpath: ['file://{tmp_path}/shared']}}")
    project.write("app.py", "import hydra\nhydra.main('conf', 'config', None)(lambda cfg: cfg.db.v)()")
    project.run("-l", "--detach", "--script", project.write("gate.py", GATE))
    project.run("-l", "--detach", "--after=gate", "--app", "app.py")
    (tmp_path / "shared/db/a.yaml").write_text("v: NEW")
    project.write("go", "")
    project.run("wait", "app")
    assert project.jobs("app")[0]["result"] == "old"
