"""What a launch makes of the settings of services, before anything starts."""

import random
import subprocess

import pytest
from harness import stand_in_gpus
from omegaconf import OmegaConf
from service_jobs import service

from orchestrate.backends import sizes
from orchestrate.backends.local.sizing import Machine, fit
from orchestrate.backends.protocol import Sizing
from orchestrate.backends.slurm import options
from orchestrate.backends.slurm.packing import room
from orchestrate.launch import services
from orchestrate.launch.hydra import omegaconf_hooks
from orchestrate.runs import services as placing
from orchestrate.runs.records import Identity, Job
from orchestrate.runs.settings import Settings
from orchestrate.util.configs import literal
from orchestrate.util.errors import Refused

VALUES = [
    "two  words",
    "it's",
    '"; echo no; "',
    "'; echo no; '",
    "$(echo no)",
    "`echo no`",
    "*",
    "a\nb",
    "",
    "\\",
    "é#",
]
SHOW = "printf '<%s>'"
# Each command, and what it prints with V for the value.
COMMANDS = {
    f"{SHOW} ${{v}} end": "<V><end>",
    f"{SHOW} --key=${{v}}": "<--key=V>",
    f'{SHOW} "it\'s ${{v}}"': "<it's V>",
    f'{SHOW} \'{{"key": "${{v}}"}}\' ${{v}}': '<{"key": "V"}><V>',
    f"{SHOW} \"$({SHOW} '${{v}}')\"": "<<V>>",
    f"# it's a comment\n{SHOW} \\' ${{v}}": "<'><V>",
    f"cat <<END\nit's ${{v}}\nEND\n{SHOW} ${{v}}": "it's V\n<V>",
    f"x=1; {SHOW} \\${{x}} ${{inner}}": "<1><(V)>",
    "${whole.command}": "<V>",
}


def command_of(template, **values):
    launcher = {"services": {"web": {"command": template}}}
    config = OmegaConf.create({"hydra": {"launcher": launcher, "runtime": {}}, **values})
    with services.kept_as_references(["web"]):
        return services.launcher_values(config)["services"]["web"]["command"]


@pytest.mark.parametrize("template", COMMANDS)
def test_a_value_stays_text_wherever_it_stands_in_a_command(template):
    for value in VALUES:
        others = {"inner": "(${v})", "whole": {"command": f"{SHOW} ${{..v}}"}}
        command = command_of(template, v=literal(value), **others)
        printed = subprocess.run(["bash", "-c", command], capture_output=True, text=True, check=True).stdout
        assert printed == COMMANDS[template].replace("V", value), command


def test_a_command_has_the_escapes_of_any_other_value():
    rng = random.Random(0)
    for _ in range(200):
        text = "".join(rng.choices(["\\", "${v}", "${oc.select:v, 'x'}", "$", "a", " ", "}"], k=6))
        config = OmegaConf.create({"v": "V", "text": text})
        pieces = omegaconf_hooks.pieces(text)
        assert "".join("V" if is_interpolation else piece for piece, is_interpolation in pieces) == config.text


@pytest.mark.parametrize(
    ("template", "words"),
    [
        ("serve ${HOME}", r"write \\\$\{HOME\}"),
        ("serve ${service:wbe}", "no service 'wbe'. Did you mean 'web'"),
        ("serve ${service:web.url}", "add .host, .port or .all"),
        ("cat <<'END'\n${v}\nEND", "cannot go into <<'END'"),
    ],
)
def test_a_command_that_cannot_be_filled_in_is_refused(template, words):
    with pytest.raises(Refused, match=words):
        command_of(template, v="two words")


@pytest.mark.parametrize(
    ("given", "words"),
    [
        (["web"], "Give each service a name and a command"),
        ({"web": "serve"}, "Put the command in hydra.launcher.services.web.command"),
        ({"a/b": {"command": "serve"}}, "has the name 'a/b'"),
        ({"web": {"gpus": 1}}, "web.command is None"),
        ({"web": {"command": ["serve", "-p"]}}, "Set it to shell text"),
        ({"web": {"command": "serve", "gpu": 1}}, "Did you mean 'gpus'"),
        ({"web": {"command": "serve", "gpus": -1}}, "web.gpus is -1"),
        ({"web": {"command": "serve", "nodes": True}}, "web.nodes is True"),
        ({"web": {"command": "serve", "ready": "http://host/health"}}, "without a host"),
        ({"web": {"command": "serve", "ready": "log:("}}, "not a regular expression"),
        ({"web": {"command": "serve", "ready_timeout_s": 0}}, "above 0"),
    ],
)
def test_bad_settings_are_refused_with_their_fix(given, words):
    with pytest.raises(Refused, match=words):
        Settings.checked({"services": given})


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["+url=${service:web}"], "the job has no service 'web'"),
        ([*service("a", "serve ${service:b}"), *service("b")], "Put b before a"),
        ([*service(gpus=1), "+hydra.job.env_set.CUDA_VISIBLE_DEVICES=1"], "may be those of the job's services"),
    ],
)
def test_a_launch_is_refused(project, arguments, words):
    assert words in project.refused("-l", "--script", project.write("a.py", ""), *arguments, env=stand_in_gpus(2))


def test_a_server_in_a_setup_line_is_pointed_to_services():
    identity = Identity({}, {}, "", [])
    (warning,) = services.check(identity, [], Settings(setup=["make && ls", "python server.py &"]))
    assert "make it a service" in warning


def settings_with(services, **keys):
    return Settings.checked(
        {"services": {name: {"command": "serve", **each} for name, each in services.items()}, **keys}
    )


def on_slurm(services, **keys):
    settings = settings_with(services, **keys)
    size, note = sizes.with_services(sizes.as_asked(settings), settings)
    return Job(0, [], "0", "slurm", size, settings), note


def test_ranks_get_the_gpus_that_the_services_leave_on_this_machine():
    settings = settings_with({"a": {"gpus": 1}, "b": {"gpus": 2, "nodes": 3}}, tasks_per_node="auto")
    size, note = fit(settings, Machine(cores=8, gpus=8, idle_gpus=8), Sizing(1))
    assert (size.ranks, size.gpus_per_node, size.most_gpus, size.all_nodes) == (5, 5, 8, 1)
    assert "service b runs as one copy" in note
    assert [copy.first_gpu for copy in placing.copies(Job(0, [], "0", "local", size, settings))] == [5, 6]


@pytest.mark.parametrize(
    ("gpus", "ranks", "words"),
    [(1, 1, "need 2 GPU"), (2, 1, "share none with a rank"), (3, 2, "services take 2 of its 3")],
)
def test_a_machine_with_too_few_gpus_refuses(gpus, ranks, words):
    with pytest.raises(Refused, match=words):
        fit(settings_with({"a": {"gpus": 2}}, tasks_per_node=ranks), Machine(8, gpus, gpus), Sizing(1))


@pytest.mark.parametrize(
    ("services", "keys", "asked", "idle"),
    [
        ({"a": {"gpus": 1}}, {"gpus_per_node": 2}, {"nodes": 1, "gpus_per_node": 3}, 0),
        ({"a": {"gpus": 1}}, {"gres": "nvme:1,gpu:a100:2"}, {"gres": "nvme:1,gpu:a100:3"}, 0),
        ({"a": {"gpus": 1}}, {"gres": "gpu"}, {"gres": "gpu:2"}, 0),
        ({"a": {"gpus": 4, "nodes": 2}}, {"gpus_per_node": 4, "nodes": 3}, {"nodes": 5, "gpus_per_node": 4}, 0),
        ({"a": {"gpus": 1}}, {"gpus_per_node": 2, "nodes": 2}, {"nodes": 2, "gpus_per_node": 3}, 1),
        ({"a": {"gpus": 4, "nodes": 1}}, {}, {"nodes": 2, "gpus_per_node": 4}, 4),
    ],
)
def test_slurm_is_asked_for_the_services_too(services, keys, asked, idle):
    job, note = on_slurm(services, **keys)
    parameters = options.parameters(job, None)
    assert {key: parameters[key] for key in asked} == asked
    assert f"so {idle} will sit idle" in note if idle else note is None


@pytest.mark.parametrize("keys", [{"gpus_per_node": 1}, {"gres": "gpu:1"}])
def test_a_packed_allocation_has_gpus_for_each_jobs_services(keys):
    job, _ = on_slurm({"a": {"gpus": 2}}, pack=2, **keys)
    parameters = options.parameters(room.allocation_for(job), None)
    assert parameters.get("gpus_per_node", parameters.get("gres")) in (6, "gpu:6")


def test_each_copy_has_a_node_and_a_label():
    job, _ = on_slurm({"a": {"nodes": 2}, "b": {}, "c": {"nodes": 1}})
    found = [(copy.label, copy.own_node) for copy in placing.copies(job)]
    assert found == [("a.0", 0), ("a.1", 1), ("b", None), ("c", 2)]
    with pytest.raises(Refused, match="needs 4 nodes, and a packed job stays on one"):
        room.require_packable(job, {})
