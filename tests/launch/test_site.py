"""`site=NAME` applies conf/site/NAME.yaml to a program of any kind."""

import pytest

SITE = '# @package hydra.launcher\npartition: "gpu"\naccount: "0123"\nsetup: ["echo \\"a, b\\" \'c\'"]\n'


def program(project, kind):
    if kind == "script":
        return ["--script", project.write("train.py", "")]
    if kind == "app":
        return ["--app", project.app("pass")]
    return []


@pytest.mark.parametrize("kind", ["script", "app", "built-in"])
def test_the_sites_settings_reach_the_batch_script_below_typed_ones(project, kind):
    project.write("conf/site/big.yaml", "")
    (project.path / "conf/site/big.yaml").write_bytes(b"\xef\xbb\xbf" + SITE.replace("\n", "\r\n\r\n").encode())
    shown = project.run("-g", "--dry-run", "hydra.launcher.partition=own", "site=big", *program(project, kind)).out
    assert "--partition=own\n" in shown
    assert "--account=0123\n" in shown
    assert "\necho \"a, b\" 'c'\n" in shown


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("partition: [gpu", "conf/site/big.yaml is not a valid config"),
        ("- partition", "must hold only launcher settings"),
        ("partiton: gpu", "partition"),
        ("# x\n" * 300_000, "over 1 MB"),
    ],
    ids=["broken", "a list", "misspelt", "huge"],
)
def test_a_bad_site_file_is_refused(project, text, message):
    project.write("conf/site/big.yaml", text)
    assert message in project.refused("-g", "--dry-run", "site=big", *program(project, "script"))


def test_a_misspelt_site_gets_the_nearest_name(project):
    project.write("conf/site/biggest.yaml", SITE)
    assert "biggest" in project.refused("-g", "--dry-run", "site=bigest", *program(project, "script"))


def test_a_programs_own_option_of_that_name_is_left_to_it(project):
    project.write("conf/site/paris.yaml", "latitude: 48.9")
    project.write("conf/config.yaml", "defaults: [{site: null}]")
    app = project.app("return cfg.site.latitude")
    text = (project.path / app).read_text().replace("None)", "None, config_path='conf', config_name='config')")
    project.run("-l", "--app", project.write(app, text), "site=paris")
    assert project.jobs()[0]["result"] == 48.9


def test_init_says_so_where_there_is_no_slurm_to_ask(project):
    assert "Slurm" in project.refused("init", "--site", env={"PATH": str(project.path)})
    assert not (project.path / "conf").exists()
