"""`Checkpoints.load()` gives each rank the state that it saved, or fails and names the part."""

import textwrap
import time

import numpy
import pytest
import torch

import orchestrate
from orchestrate.util import caveats, environment


class Average:
    def __init__(self, forgets=False):
        self.weights = torch.zeros(3)
        self.forgets = forgets

    def state_dict(self):
        return {"weights": self.weights, "seconds": time.perf_counter()}

    def load_state_dict(self, state):
        if not self.forgets:
            self.weights = state["weights"]


def parts(dtype=torch.float32, **options):
    model = torch.nn.Sequential(torch.nn.Linear(3, 2), torch.nn.BatchNorm1d(2)).to(dtype)
    optimizer = torch.optim.NAdam(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
    batches = orchestrate.loader(torch.randn(8, 3, dtype=dtype), 2, num_workers=0)
    return {
        "model": model,
        "optimizer": optimizer,
        "scheduler": scheduler,
        "batches": batches,
        "average": Average(**options),
    }


@pytest.fixture
def saved(tmp_path, monkeypatch):
    monkeypatch.setenv(environment.JOB_DIR, str(tmp_path))
    monkeypatch.setattr(caveats, "_caveats", set())
    made = parts()
    checkpoints = orchestrate.Checkpoints(**made)
    for step, batch in enumerate(made["batches"], 1):
        made["model"](batch).square().sum().backward()
        made["optimizer"].step()
        made["scheduler"].step()
        made["average"].weights += 1
        if step == 2:
            checkpoints.save(step)
    return tmp_path / "checkpoints/step-000000002.pt"


def test_a_whole_checkpoint_passes(saved):
    assert orchestrate.Checkpoints(**parts()).load() == 2
    assert not caveats.so_far()


@pytest.mark.parametrize(
    "keys",
    [
        ("model", "0.bias"),
        ("model", "1.running_var"),
        ("optimizer", "state", 0, "exp_avg"),
        ("optimizer", "param_groups", 0, "lr"),
        ("scheduler", "last_epoch"),
        ("average", "weights"),
        ("batches", "position"),
    ],
    ids=str,
)
def test_a_corrupted_part_is_named_and_the_checkpoint_stays(saved, keys):
    content = torch.load(saved)
    owner = content["parts"]
    for key in keys[:-1]:
        owner = owner[key]
    owner[keys[-1]] += 1
    torch.save(content, saved)
    with pytest.raises(RuntimeError) as failure:
        orchestrate.Checkpoints(**parts()).load()
    assert f"It differs in {'.'.join(map(str, keys))}. The checkpoint is kept: {saved}" in str(failure.value)
    assert orchestrate.Checkpoints(**parts()).load(saved) == 2


def test_a_part_that_does_not_load_its_state_fails_unless_the_check_is_off(saved, monkeypatch):
    with pytest.raises(RuntimeError, match=r"average\.weights.*check_resume=false"):
        orchestrate.Checkpoints(**parts(forgets=True)).load()
    monkeypatch.setenv(environment.CHECK_RESUME, "False")
    assert orchestrate.Checkpoints(**parts(forgets=True)).load() == 2
    assert "average.weights" in caveats.so_far()[0]


def test_weights_may_be_loaded_in_another_precision(saved):
    assert orchestrate.Checkpoints(model=parts(torch.bfloat16)["model"]).load() == 2


def test_an_optimizers_state_keeps_its_precision(tmp_path):
    first = parts(torch.bfloat16)
    second = parts(torch.bfloat16)
    first["model"](torch.randn(2, 3, dtype=torch.bfloat16)).sum().backward()
    first["optimizer"].step()
    orchestrate.Checkpoints(tmp_path, **first).save(1)
    orchestrate.Checkpoints(tmp_path, **second).load()
    products = [each["optimizer"].state_dict()["state"][0]["mu_product"] for each in (first, second)]
    assert products[0].item() == products[1].item()


@pytest.mark.parametrize("stop", range(1, 9))
def test_waiting_gradients_frozen_layers_and_numpys_numbers_come_back(tmp_path, stop):
    def train(folder, last):
        torch.manual_seed(0)
        model = torch.nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters())
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: numpy.cos(step / 9))
        checkpoints = orchestrate.Checkpoints(folder, model=model, optimizer=optimizer, scheduler=scheduler)
        for step in range(checkpoints.load() + 1, last + 1):
            model(torch.randn(3)).square().sum().backward()
            if step % 3 == 0:
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            if step == 3:
                model.bias.requires_grad_(False)
        checkpoints.save(last)
        return [each.tolist() for each in model.parameters()]

    train(tmp_path, stop)
    assert train(tmp_path, 9) == train(tmp_path / "whole", 9)


def test_gradients_that_a_step_has_used_are_not_saved(saved):
    assert torch.load(saved)["ranks"][0]["gradients"] == {}


@pytest.mark.slow
def test_three_ranks_with_states_of_their_own_end_with_the_bits_of_an_unbroken_job(job, tmp_path):
    script = """
        import torch, orchestrate
        me = orchestrate.init()

        class Memory:
            value = torch.zeros(7)
            def state_dict(self):
                return {"value": self.value}
            def load_state_dict(self, state):
                self.value = state["value"]

        def train(folder, last):
            torch.manual_seed(0)
            model = torch.nn.Sequential(torch.nn.Linear(7, 300), torch.nn.BatchNorm1d(300), torch.nn.Linear(300, 5))
            ddp = torch.nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
            optimizer, memory = torch.optim.SGD(model.parameters(), 0.01), Memory()
            torch.manual_seed(me.rank)
            checkpoints = orchestrate.Checkpoints(folder, model=model, optimizer=optimizer, memory=memory)
            for step in range(checkpoints.load() + 1, last + 1):
                batch = torch.randn(4, 7) + memory.value
                memory.value = batch.mean(0)
                optimizer.zero_grad()
                ddp(batch).square().sum().backward()
                optimizer.step()
            checkpoints.save(last)
            return model.state_dict()

        whole = train("whole", 4)
        train("parts", 2)

        def main(_):
            return all(map(torch.equal, whole.values(), train("parts", 4).values()))
    """
    (tmp_path / "three.py").write_text(textwrap.dedent(script))
    assert job("script", file=str(tmp_path / "three.py"), ranks=3, config={}).attempt()["results"] == [True] * 3
