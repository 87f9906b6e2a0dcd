"""`replicas_differ`: samples the parameters of each DDP model, for the supervisor to compare.

The sample is taken before a step, when whatever follows the previous one has been done on all ranks. Each model counts
its own steps, since one rank may train something else by itself.
"""

import base64
import time
import weakref
from typing import Any

import numpy

from orchestrate.checks.rank import models, steps, tensors, torch_internals
from orchestrate.checks.rank.check import Check, Progress, Step, current_line
from orchestrate.checks.rank.groups import Groups
from orchestrate.checks.reports import Group, Outbox, Weights

# A plain sum would hide a change that leaves it the same, as that of a softmax layer's bias does.
_FACTORS = numpy.cos(numpy.arange(tensors.SAMPLE_SIZE))
_WITNESS_SIZE = 4096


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
        self.forwards: set[str] = set()  # The kinds of forward passes since the latest step.
        self.sync = "averaged"
        self.is_step_open = False
        self.sent_names: list[str] = []
        self.is_exempt = False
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
        if self._witness_place is None:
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

    def __init__(self, outbox: Outbox, progress: Progress) -> None:
        super().__init__(outbox, progress)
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

    def before_ddp_forward(self, ddp: Any, inputs: Any) -> None:
        kind = "averaged" if ddp.require_backward_grad_sync else "no_sync"
        for replica in self._replicas:
            if replica.ddp() is ddp:
                replica.forwards.add(kind)

    def before_step(self, optimizer: Any) -> None:
        for replica in self._stepped_by(optimizer):
            if replica.sync != "averaged":
                self._read_witness(replica, is_after_step=False)
            if not replica.counter.note(optimizer):
                continue
            replica.is_step_open = True
            if replica.schedule.take(replica.counter.count):
                began = time.perf_counter()
                self._send_sample(replica)
                replica.schedule.add_cost(time.perf_counter() - began)

    def after_step(self, step: Step) -> None:
        for replica in self._stepped_by(step.optimizer):
            if replica.is_step_open:
                replica.is_step_open = False
                replica.sync = min(replica.forwards, default="bypassed")  # One averaged pass is enough.
                replica.forwards.clear()
            if replica.sync != "averaged":
                self._read_witness(replica, is_after_step=True)

    def at_the_end(self, models: models.Models) -> None:
        for replica in self._replicas:
            if not replica.is_exempt:
                self._exempt_if_by_design(replica)

    def _stepped_by(self, optimizer: Any) -> list[_Replica]:
        if not self._replicas:
            return []
        if optimizer not in self._of_optimizer:
            own = set(map(id, models.parameters_of(optimizer)))
            alive = [each for each in self._replicas if each.module() is not None]
            found = [each for each in alive if not own.isdisjoint(map(id, each.parameters().values()))]
            self._of_optimizer[optimizer] = found
        return [each for each in self._of_optimizer[optimizer] if not each.is_exempt and each.module() is not None]

    def _read_witness(self, replica: _Replica, is_after_step: bool) -> None:
        """Local SGD steps without DDP's help too. But it then changes the weights itself, between two steps."""
        plain = tensors.readable_floats(replica.witness_parameter())
        if plain is not None:
            replica.witness.add(is_after_step, tensors.spread(plain, _WITNESS_SIZE).double().square().sum())

    def _exempt_if_by_design(self, replica: _Replica) -> None:
        ddp = replica.ddp()
        replica.is_exempt = ddp is not None and torch_internals.may_differ_by_design(ddp)
        for is_after_step, value in replica.witness.take(may_wait=True):
            if not is_after_step and replica.witness_after_step is not None:
                replica.is_exempt |= value != replica.witness_after_step
            replica.witness_after_step = value if is_after_step else None
        if replica.is_exempt:
            self._outbox.send(Weights(replica.group, replica.counter.count, "", replica.sync, is_exempt=True))

    def _send_sample(self, replica: _Replica) -> None:
        self._exempt_if_by_design(replica)
        if replica.is_exempt:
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
        self._outbox.send(Weights(replica.group, replica.counter.count - 1, text, replica.sync, **details))
