"""Programs that were not written for the checks get no finding: our examples, and the scripts of installed packages."""

import importlib.util
import json
import random

import pytest
from harness import RANDOM_EVERYTHING, ROOT, log_of

pytestmark = [pytest.mark.long, pytest.mark.timeout(600)]
OURS = {
    "ddp": ["--script", ROOT / "examples/ddp.py"],
    "accelerate": ["--script", ROOT / "examples/accelerate_script.py"],
    "lightning": ["--app", ROOT / "examples/lightning_app.py"],
    "distilgpt2": ["--script", ROOT / "examples/distilgpt2.py", "--", "${job_dir}"],
    "built-in task": [],
    "built-in task with workers": RANDOM_EVERYTHING,
    "built-in task with FSDP": ["task.parallel=fsdp", "task.epochs=3"],
    "built-in task in fp16": ["task.precision=fp16", "task.accumulate=2", "task.clip=1", "task.epochs=3"],
}
MISTAKES = {ROOT / "examples/stuck.py", ROOT / "examples/unshuffled.py"}  # The README shows how these are reported.
GENERATES = ["--max_completion_length=4", "--num_generations=2", "--reward_funcs=rewards.length"]
TRL = {
    "sft": (["text"], []),
    "dpo": (["prompt", "chosen", "rejected"], []),
    "kto": (["prompt", "completion", "label"], []),
    "reward": (["chosen", "rejected"], []),
    "grpo": (["prompt"], GENERATES),
    "rloo": (["prompt"], GENERATES),
    "distillation": (["prompt"], ["--max_completion_length=4", "--teacher_model_name_or_path=teacher"]),
}


def assert_nothing_is_found(project):
    (job,) = project.jobs()
    assert job["findings"] == []
    assert "job runs without" not in log_of(job, "rank0.err")


def test_every_example_is_listed():
    listed = {word for arguments in OURS.values() for word in arguments}
    assert set((ROOT / "examples").glob("*.py")) <= listed | MISTAKES


@pytest.mark.parametrize("name", OURS)
def test_ours(project, name):
    project.copy("interruptible.py")
    project.write("go", "")
    project.run("-l", "-n2", *OURS[name])
    assert_nothing_is_found(project)


def test_the_starter(project):
    project.run("init")
    project.run("-l", "-n2", "--app", "train.py")
    assert_nothing_is_found(project)


@pytest.mark.parametrize("script", TRL)
def test_trl(project, script):
    from programs import model_families

    for name in ("model", "teacher"):
        model_families.built("llama")[0].save_pretrained(project.path / name)
        model_families.tokenizer().save_pretrained(project.path / name)
    columns, more = TRL[script]
    chance = random.Random(0)

    def cell(column):
        if column == "label":
            return chance.random() < 0.5
        return "".join(f" w{chance.randrange(3, model_families.WORDS)}" for _ in range(4))

    rows = [json.dumps({column: cell(column) for column in columns}) for _ in range(48)]
    project.write("data/train.jsonl", "\n".join(rows))
    project.write("rewards.py", "def length(completions, **_):\n    return [float(len(x)) for x in completions]\n")
    arguments = ["--model_name_or_path=model", "--dataset_name=data", "--output_dir=out", "--use_cpu", "--bf16=false"]
    arguments += ["--max_steps=40", "--per_device_train_batch_size=2", "--learning_rate=1e-3", "--ddp_backend=gloo"]
    env = {"HF_HOME": str(project.path / ".cache"), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    file = importlib.util.find_spec(f"trl.scripts.{script}").origin
    project.run("-l", "-n2", "--script", file, "hydra.launcher.snapshot=false", "--", *arguments, *more, env=env)
    assert_nothing_is_found(project)
