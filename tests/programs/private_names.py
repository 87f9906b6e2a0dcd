"""Looks names up in the objects of a running training. tests/stopped_fits.py runs it."""

import importlib.util
import re
from pathlib import Path
from types import SimpleNamespace

import accelerate
import lightning
import torch
import torchmetrics
import transformers
from programs.generated_fits import Net, Rows
from programs.special_fits import data, make


def locals_of(function):
    return SimpleNamespace(**dict.fromkeys(function.__code__.co_varnames))


def attributes_in_source(package, file):
    """The package would take seconds to import."""
    source = Path(importlib.util.find_spec(package).origin).parent / file
    return SimpleNamespace(**dict.fromkeys(re.findall(r"self\.(\w+) =", source.read_text())))


def missing_in(trainer, names):
    modules = {each.__name__: each for each in (accelerate, lightning, torch, torchmetrics, transformers)}
    known = modules | {"trainer": trainer, "locals_of": locals_of, "attributes_in_source": attributes_in_source}
    missing = []
    for expression, of_owner in names.items():
        try:
            owner = eval(expression, known)
        except AttributeError:
            missing.append(expression)
        else:
            missing += [f"{expression}.{name}" for name in of_owner if not hasattr(owner, name)]
    return missing


def missing_names(parts):
    """Return those of `parts["names"]` that the framework lacks."""
    found = []

    class Lookup(lightning.Callback):
        def on_train_batch_end(self, trainer, *_):
            found.append(missing_in(trainer, parts["names"]))

    if parts["framework"] == "lightning":
        trainer, module = make(chosen=[Lookup()], max_steps=1)
        module.save_hyperparameters({"width": 1})
        trainer.fit(module, data())
        return found[0]
    workers = {"dataloader_num_workers": 1, "dataloader_persistent_workers": True}
    arguments = transformers.TrainingArguments("out", max_steps=1, use_cpu=True, save_strategy="no", **workers)
    trainer = transformers.Trainer(Net(), arguments, train_dataset=Rows(8, 0), eval_dataset=Rows(8, 0))
    trainer.train()
    trainer.evaluate()
    return missing_in(trainer, parts["names"])
