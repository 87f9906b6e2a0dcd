import shutil
import subprocess
import sysconfig

import pytest

from orchestrate.launch import sources

BODY = """
    print("started")
    while not os.path.exists("go"):
        time.sleep(0.05)
    import installed.part, lib.late, removed
    here = Path(__file__).resolve().parent
    read = [(here / "data/x.bin").read_text(), Path("data/x.bin").read_text(), (here / "conf/a.yaml").read_text()]
    return [VERSION, lib.late.VERSION, installed.part.VERSION, removed.VERSION, *read]
"""
# What setuptools writes for an editable install: a finder, with nothing on sys.path.
FINDER = """
    import importlib.util, sys
    class Finder:
        def find_spec(name, path=None, target=None):
            return importlib.util.spec_from_file_location(name, {!r}) if name == "installed" else None
    sys.meta_path.append(Finder)
"""


def write_version(project, version):
    for module in ("lib/late.py", "src/installed/part.py", "removed.py"):
        project.write(module, f"VERSION = {version}")
    project.write("conf/a.yaml", f"v: {version}")
    project.write("data/x.bin", f"data {version}")
    return project.app(BODY, f"from pathlib import Path\nimport finder\nVERSION = {version}")


@pytest.mark.parametrize("git", [False, True])
def test_a_job_that_starts_later_runs_the_code_as_submitted(project, git):
    project.write("src/installed/__init__.py", "")
    project.write("finder.py", FINDER.format(str(project.path / "src/installed/__init__.py")))
    project.write("env/pyvenv.cfg", "")
    project.write("env/big.py", "")
    if git:
        commit = "git init -q && git -c user.name=t -c user.email=t@example.com commit -q --allow-empty -m start"
        subprocess.run(commit, shell=True, cwd=project.path, check=True)
    launch = project.start("-l", "--app", write_version(project, 1), "+n=0,1", "hydra.launcher.array_parallelism=1")
    launch.shows("started")
    write_version(project, 2)
    (project.path / "removed.py").unlink()
    project.write("go", "")
    launch.ends()
    status = project.status()
    assert [job["result"] for job in status["jobs"]] == [[1, 1, 1, 1, "data 2", "data 2", "v: 1"]] * 2
    assert (len(status["git_commit"] or ""), status["git_dirty"]) == ((40, True) if git else (0, None))
    (copy,) = project.path.glob("outputs/*/*/.orchestrate/launches/0/code/0-*")
    assert [(copy / name).exists() for name in ("data", "env", "outputs", "lib")] == [False, False, False, True]
    assert not list(copy.parent.glob("*-" + sysconfig.get_path("purelib").rpartition("/")[2]))


@pytest.mark.long
def test_an_oversized_snapshot_is_refused_naming_its_largest_part(project):
    project.write("generated/tables.py", "#" * 3_000_000)
    launch = ["-l", "--app", project.app("pass"), "+n=0,1", "hydra.launcher.snapshot_max_mb=2"]
    assert "the largest part is generated" in project.refused(*launch)
    project.run(*launch, "hydra.launcher.snapshot=false")


@pytest.mark.parametrize("detach", [[], ["--detach"]])
@pytest.mark.long
def test_a_finished_run_has_no_links_and_its_copy_resumes_with_its_data(project, detach):
    project.write("data/x.bin", "data")
    app = project.app("assert os.path.exists('fixed')\nreturn open(os.path.dirname(__file__) + '/data/x.bin').read()")
    project.run("-l", "--app", app, "+n=0,1", "hydra.sweep.dir=outputs/run", *detach, code=None)
    project.is_left_clean(60)
    assert not [path for path in (project.path / "outputs").rglob("*") if path.is_symlink()]
    shutil.copytree(project.path / "outputs/run", project.path / "copy")
    project.write("fixed", "")
    project.run("resume", "copy")
    assert [job["result"] for job in project.jobs("copy")] == ["data"] * 2


def test_a_file_that_is_removed_while_the_code_is_copied_is_named_and_nothing_starts(project):
    top = """
        def remove_as_the_copying_begins(event, arguments):
            if event == "os.mkdir" and str(arguments[0]).endswith("/code") and os.path.exists("old.py"):
                os.remove("old.py")
        sys.addaudithook(remove_as_the_copying_begins)
    """
    project.write("old.py", "")
    launch = ["-l", "--app", project.app("pass", top), "+n=0,1"]
    assert "old.py was removed while the code was being copied" in project.refused(*launch)
    assert not list(project.path.glob("outputs/*/*"))
    project.run(*launch)


@pytest.mark.parametrize("named", [".venv/bin/train", "env/lib/site-packages/tool/train.py"])
def test_a_program_in_the_projects_own_environment_does_not_get_that_copied(project, named):
    for name in ("own.py", ".venv/pyvenv.cfg", ".venv/bin/other.py", "env/lib/site-packages/other/__init__.py", named):
        project.write(name, "")
    found = sources.under(project.path, also=[project.path / named])
    assert [path.name for path in found] == ["own.py"]
