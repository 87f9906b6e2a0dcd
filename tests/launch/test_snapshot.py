import shutil
import subprocess
import sysconfig

import pytest

from orchestrate.launch import snapshot, sources
from orchestrate.runs import provenance
from orchestrate.runs.folder import LaunchFolder
from orchestrate.runs.records import Program
from orchestrate.util import system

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


def survey_of(project, script):
    folder = str((project.path / script).parent)
    program = Program("script", str(project.path / script), [], folder, [folder])
    return snapshot.survey(program, max_mb=1, wanted=snapshot.Wanted(folders=[str(project.path / "checkout")]))


def test_our_own_package_is_copied_only_as_a_part_of_the_project(project, monkeypatch):
    for name in ("checkout/setup.py", "checkout/orchestrate/api.py", "study/setup.py"):
        project.write(name, "")
    monkeypatch.setattr(system, "installed_package", lambda: project.path / "checkout/orchestrate")
    for script, expected in [("study/setup.py", {"setup.py"}), ("checkout/setup.py", {"setup.py", "api.py"})]:
        copied = survey_of(project, script).roots[project.path / "checkout"].copied
        assert {path.name for path in copied} == expected


def test_the_checksums_on_record_are_those_of_the_copies_and_of_the_project(project):
    project.write(".gitignore", "ignored.*")
    for name in ("lib/deep/part.py", "lib/table.json", "lib/ignored.json", "lib/ignored.py", "../beside/tool.py"):
        project.write(name, f"# {name}")
    beside = {"PYTHONPATH": str(project.path.parent / "beside")}
    project.run("-l", "--script", project.write("train.py", ""), "+n=0,1", env=beside)
    [folder] = project.path.glob("outputs/*/*/.orchestrate/launches/0")
    recorded = provenance.recorded(LaunchFolder(folder)).files
    own = {name for name in recorded if not name.startswith(f"{system.PACKAGE.parent.name}/")}  # An editable install.
    assert own == {"train.py", "lib/deep/part.py", "lib/table.json", "lib/ignored.py", "beside/tool.py"}
    assert recorded == provenance.checksums(provenance.copies(LaunchFolder(folder)))
    assert recorded["lib/deep/part.py"] == provenance.checksum((project.path / "lib/deep/part.py").read_bytes())


def test_a_copy_is_no_more_open_than_the_folders_of_its_source_and_of_a_links_target(project):
    for name in ("open/a.py", "group/deep/b.py", "../closed/c.py"):
        project.write(name, "")
        (project.path / name).chmod(0o644)
    for name, mode in {"open": 0o755, "group": 0o750, "group/deep": 0o755, "../closed": 0o700}.items():
        (project.path / name).chmod(mode)
    (project.path / "open/link.py").symlink_to(project.path.parent / "closed/c.py")
    modes = sources.modes(project.path, list(sources.under(project.path)))
    assert {path.name: mode for path, mode in modes.items()} == {"a.py": 0o644, "b.py": 0o640, "link.py": 0o600}
