"""`replicas_differ`: samples the parameters of each DDP model, for the supervisor to compare.

The sample is taken before a step, when whatever follows the previous one has been done on all ranks. Each model counts
its own steps, since one rank may train something else by itself.
"""

import base64
import time
import weakref
from typing import Any

import numpy
import torch

from orchestrate.checks.rank import models, steps, tensors, torch_internals
from orchestrate.checks.rank.check import Check, Training, current_line
from orchestrate.checks.rank.groups import Groups
from orchestrate.checks.reports import Group, Weights

# A plain sum would hide a change that leaves it the same, as that of a softmax layer's bias does.
_FACTORS = numpy.cos(numpy.arange(tensors.SAMPLE_SIZE))
_WITNESS_SIZE = 4096
_IN_A_WATCHED_STEP = ("before_ddp_forward", "before_step")


class _Replica:
    """This rank's copy of one DDP model."""

    def __init__(self, ddp: Any, group: Group) -> None:
        self.group = group
        self.ddp = weakref.ref(ddp)
        self.module = weakref.ref(ddp.module)  # A program that bypasses the wrapper may drop it.
        self.is_first_rank = ddp.process_group.rank() == 0
        self.ignored = set(ddp.parameters_to_ignore)
        self.as_wrapped = {id(each) for each in self.parameters().values()}
        self.counter = steps.Counter()
        self.schedule = steps.Schedule()
        # The kinds of forward passes since the latest step, or None if they are not being noted.
        self.forwards: set[str] | None = set()
        self.sync = "averaged"
        self.sent_names: list[str] = []
        self.witness: tensors.Readings[bool] = tensors.Readings()  # The label is whether a step has just ended.
        self.witness_after_step: float | None = None
        self._witness_place: tuple[weakref.ref[Any], str] | None = None

    def parameters(self) -> dict[str, Any]:
        """Return, by name, those that should be equal on all ranks."""
        found = {}
        for prefix, module in models.parts_of(self.module()):
            for name, parameter in torch_internals.own_parameters(module):
                if parameter.requires_grad and not torch_internals.is_dtensor(parameter):
                    found[prefix + name] = parameter
        return {name: each for name, each in found.items() if not self._is_ignored(name)}

    def witness_parameter(self) -> Any:
        """Return the model's last trainable parameter, which nearly every step changes."""
        if self._witness_place is None and self.module() is not None:
            for _, module in models.parts_of(self.module()):
                for name, parameter in torch_internals.own_parameters(module):
                    if id(parameter) in self.as_wrapped:
                        self._witness_place = (weakref.ref(module), name)
        if self._witness_place is None:
            return None
        owner, name = self._witness_place
        return getattr(owner(), name, None)

    def _is_ignored(self, name: str) -> bool:
        return name in self.ignored or f".{name}" in self.ignored


class Replicas(Check):
    name = "replicas_differ"
    events = ("after_wrapping",)

    def __init__(self, training: Training) -> None:
        super().__init__(training)
        self._groups = Groups()
        self._replicas: list[_Replica] = []
        self._of_optimizer: weakref.WeakKeyDictionary[Any, list[_Replica]] = weakref.WeakKeyDictionary()

    def after_wrapping(self, ddp: Any) -> None:
        """A model that is wrapped again is the new wrapper's from now on."""
        group = self._groups.for_next_model(ddp.process_group)
        self._replicas = [each for each in self._replicas if each.module() is not None]
        self._replicas = [each for each in self._replicas if each.module() is not ddp.module]
        if group.size > 1:
            self._replicas.append(_Replica(ddp, group))
        self._of_optimizer.clear()
        self._listen("after_step", "at_the_end", *_IN_A_WATCHED_STEP)

    def before_ddp_forward(self, ddp: Any, inputs: Any) -> None:
        kind = "averaged" if ddp.require_backward_grad_sync else "no_sync"
        for replica in self._replicas:
            if replica.ddp() is ddp and replica.forwards is not None and torch.is_grad_enabled():
                replica.forwards.add(kind)

    def before_step(self, optimizer: Any) -> None:
        for replica in self._stepped_by(optimizer):
            if replica.sync != "averaged":
                self._read_witness(replica, is_after_step=False)
            is_new_step = replica.counter.would_begin_step(optimizer)
            if is_new_step and replica.schedule.take(replica.counter.count + 1) and tensors.may_be_read():
                began = time.perf_counter()
                self._send_sample(replica)
                replica.schedule.add_cost(time.perf_counter() - began)

    def after_step(self, optimizer: Any) -> None:
        for replica in self._stepped_by(optimizer):
            if replica.counter.note(optimizer):
                self._begin_next_step(replica)
            if replica.sync != "averaged":
                self._read_witness(replica, is_after_step=True)

    def _begin_next_step(self, replica: _Replica) -> None:
        """Only the steps that are sampled are watched, until DDP is once seen not to average. Then all are."""
        was_watched = replica.forwards is not None
        if replica.forwards is not None and "averaged" not in replica.forwards:
            replica.sync = "no_sync" if replica.forwards else "bypassed"
        if replica.sync != "averaged" or replica.counter.count + 1 >= replica.schedule.next_step:
            replica.forwards = set()
            self._listen(*_IN_A_WATCHED_STEP)
        elif was_watched:
            replica.forwards = None
            if all(each.forwards is None for each in self._replicas):
                self._ignore(*_IN_A_WATCHED_STEP)

    def at_the_end(self, models: models.Models) -> None:
        for replica in self._replicas:
            self._exempt_if_by_design(replica)

    def _stepped_by(self, optimizer: Any) -> list[_Replica]:
        found = self._of_optimizer.get(optimizer)
        if found is None:
            own = set(map(id, models.parameters_of(optimizer)))
            alive = [each for each in self._replicas if each.module() is not None]
            found = [each for each in alive if not own.isdisjoint(map(id, each.parameters().values()))]
            self._of_optimizer[optimizer] = found
        return found

    def _read_witness(self, replica: _Replica, is_after_step: bool) -> None:
        """Local SGD steps without DDP's help too. But it then changes the weights itself, between two steps."""
        plain = tensors.readable_floats(replica.witness_parameter())
        if plain is not None and tensors.may_be_read():
            replica.witness.add(is_after_step, tensors.spread(plain, _WITNESS_SIZE).double().square().sum())

    def _exempt_if_by_design(self, replica: _Replica) -> bool:
        """Return whether the program keeps the replicas in its own way. They are then watched no longer."""
        ddp = replica.ddp()
        is_exempt = ddp is not None and torch_internals.may_differ_by_design(ddp)
        for is_after_step, value in replica.witness.take(may_wait=True):
            if not is_after_step and replica.witness_after_step is not None:
                is_exempt |= value != replica.witness_after_step
            replica.witness_after_step = value if is_after_step else None
        if is_exempt:
            self._replicas = [each for each in self._replicas if each is not replica]
            self._of_optimizer.clear()
            self._training.outbox.send(Weights(replica.group, replica.counter.count, "", replica.sync, is_exempt=True))
        return is_exempt

    def _send_sample(self, replica: _Replica) -> None:
        if replica.module() is None or self._exempt_if_by_design(replica):
            return
        parameters = replica.parameters()
        rows = tensors.samples(list(parameters.values()))
        with numpy.errstate(all="ignore"):
            sums = numpy.stack([(rows * _FACTORS).sum(axis=1), numpy.abs(rows).sum(axis=1)], axis=1).astype("float32")
        details: dict[str, Any] = {}
        if replica.is_first_rank and list(parameters) != replica.sent_names:
            replica.sent_names = list(parameters)
            model = type(replica.module()).__name__
            details["names"] = [f"{model}.{name}" for name in parameters]
            late = [name for name, each in parameters.items() if id(each) not in replica.as_wrapped]
            details["late"] = [f"{model}.{name}" for name in late]
            details["line"] = current_line()
        text = base64.b64encode(sums.tobytes()).decode()
        self._training.outbox.send(Weights(replica.group, replica.counter.count, text, replica.sync, **details))
