"""The parts of the checks that run in a rank, called without their hooks."""

import gc
import signal
import subprocess
import sys
import weakref

import pytest
import torch

from orchestrate.checks.rank import hooks, steps, tensors, zero_lr
from orchestrate.checks.rank.check import Check, Training
from orchestrate.checks.rank.dispatcher import Dispatcher
from orchestrate.runs.settings import CHECKS

KINDS = [*hooks._OF_ANY_JOB, *hooks._OF_SEVERAL_RANKS]


def sampled(step_s, cost_s, count):
    time = [0.0]
    schedule = steps.Schedule(lambda: time[0])
    found = []
    for step in range(1, count + 1):
        time[0] += step_s
        if schedule.take(step):
            schedule.add_cost(cost_s)
            found.append(step)
    return found


def test_each_name_of_the_settings_has_its_check():
    assert sorted(kind.name for kind in KINDS) == sorted(CHECKS)


def test_samples_double_their_distance_and_then_go_by_time():
    early = [1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 96, 128, 192]
    assert sampled(0.01, 0.005, 2600) == [*early, 256, 512, 1024, 1536, 2048, 2560]


def test_ranks_that_disagree_on_the_time_still_share_samples():
    assert set(sampled(0.009, 0.005, 9000)) < set(sampled(0.011, 0.0005, 9000))


def test_dear_samples_stay_within_their_share_of_the_time():
    late = [step for step in sampled(0.01, 0.5, 200_000) if step > 100_000]
    assert 0 < len(late) * 0.5 <= 0.004 * 1000


def test_optimizers_that_take_turns_make_one_step():
    critic = torch.nn.Identity()
    generator = torch.nn.Identity()
    counter = steps.Counter()
    turns = [critic, generator, critic, critic, generator]
    assert [counter.note(each) for each in turns] == [True, False, True, True, False]


@pytest.mark.parametrize(
    ("at_zero", "before", "has_ended", "is_long"),
    [
        (9, 4, True, False),
        (10, 40, True, True),
        (100, 1000, True, False),
        (49, 4, False, False),
        (1000, 10**6, False, True),
    ],
)
def test_what_is_long_at_a_rate_of_zero(at_zero, before, has_ended, is_long):
    assert zero_lr.is_long(at_zero, before, has_ended) is is_long


def test_a_sample_has_the_first_and_the_last_value_of_any_layout():
    values = torch.arange(1.0, 257.0).reshape(4, 4, 4, 4)
    layouts = [
        values,
        values.to(memory_format=torch.channels_last),
        values.bfloat16(),
        values.repeat(1, 1, 1, 2)[..., :4],
    ]
    assert [sorted(row) for row in tensors.samples(layouts).tolist()] == [list(range(1, 257))] * 4


def test_a_tensor_that_cannot_be_read_gives_zeros():
    freed = torch.ones(8)
    freed.untyped_storage().resize_(0)
    odd = [
        freed,
        torch.ones(2, device="meta"),
        torch.eye(2).to_sparse(),
        torch.ones(0),
        torch.nn.UninitializedParameter(),
    ]
    assert not tensors.samples([*odd, None]).any()


def test_a_batch_with_an_unknown_part_has_no_checksum():
    batch = {"mask": torch.ones(3, 2).bool().T, "scale": torch.tensor(2.0), "names": ["a"], "none": torch.ones(0)}
    assert tensors.checksum_of_batch(batch, 100) != tensors.checksum_of_batch(batch | {"names": ["b"]}, 100)
    assert tensors.checksum_of_batch([batch, object()], 100) is None


def test_numbers_on_a_device_are_read_only_when_we_may_wait_or_the_buffer_is_full():
    readings = tensors.Readings(waits_on_cpu=True)
    for number in range(1030):
        loss = torch.tensor([float(number)], requires_grad=True) * 2
        readings.add(number, loss)
    gone = weakref.ref(loss)
    del loss
    assert gone() is None
    assert readings.take(may_wait=False) == [(number, 2 * number) for number in range(1024)]
    assert readings.take(may_wait=False) == []
    assert readings.take(may_wait=True) == [(number, 2 * number) for number in range(1024, 1030)]


class Outbox(list):
    send = list.append


def dispatcher_of(kinds, outbox):
    training = Training(outbox)
    for kind in kinds:
        kind(training)
    return Dispatcher(training)


def test_no_object_of_the_programs_is_kept_alive():
    outbox = Outbox()
    dispatcher = dispatcher_of(KINDS, outbox)
    model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
    optimizer = torch.optim.SGD(model[0].parameters(), 0.1)
    for module in model.modules():
        dispatcher.note_module(module)
    for _ in range(8):
        loss = model(torch.ones(2)).sum()
        dispatcher.before_backward(loss, None)
        loss.backward()
        dispatcher.tell("after_backward")
        dispatcher.before_step(optimizer)
        dispatcher.after_step(optimizer)
    dispatcher.at_the_end()
    assert [report.check for report in outbox] == ["gradients_kept", "not_optimized"]
    watched = list(map(weakref.ref, [model, optimizer, loss, model[0].weight, model[1].weight.grad]))
    gc.disable()
    try:
        del model, optimizer, loss, module
        assert [each() for each in watched] == [None] * 5
    finally:
        gc.enable()


class Raises(Check):
    name = "raises"
    events = ("before_eval",)

    def before_eval(self, module):
        module()


def test_a_check_that_fails_costs_itself_and_one_warning(capsys):
    dispatcher = dispatcher_of([Raises], Outbox())
    for _ in range(2):
        dispatcher.tell("before_eval", lambda: 1 / 0)
    assert (
        capsys.readouterr().err
        == "warning: this job runs without the check raises (ZeroDivisionError: division by zero)\n"
    )


def test_the_error_of_a_signal_handler_reaches_the_program():
    def handler(*_):
        raise TimeoutError

    dispatcher = dispatcher_of([Raises], Outbox())
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with pytest.raises(TimeoutError):
            dispatcher.tell("before_eval", lambda: signal.raise_signal(signal.SIGUSR1))
    finally:
        signal.signal(signal.SIGUSR1, before)


def test_the_interface_imports_neither_torch_nor_numpy():
    code = "import sys, orchestrate.checks.interface; print({'torch', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"
