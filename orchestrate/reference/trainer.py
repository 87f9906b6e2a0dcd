"""The built-in task: training of a classifier, with DDP or FSDP. Copy it as the start of your own."""

import atexit
import contextlib
import importlib.util
import itertools
import math
import sys
import time
import warnings
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from hydra.utils import instantiate
from omegaconf import DictConfig
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel

import orchestrate
from orchestrate.reference.data import balanced_sampler
from orchestrate.runs import upgrade
from orchestrate.training.group import Rank

_PRECISIONS = {"fp32": None, "bf16": torch.bfloat16, "fp16": torch.float16}
_CHECK_LOSS_EVERY = 50  # Steps. Reading the loss makes the CPU wait for the GPU.


def train(cfg: DictConfig) -> float | None:
    """Train, and return the validation accuracy, or None after stopping early to be resumed."""
    upgrade.add_later_settings(cfg)  # For the runs of earlier releases. A copy of this file can leave it out.
    me = orchestrate.init()
    task = cfg.task
    torch.manual_seed(cfg.seed)
    batch_size, rest = divmod(cfg.data.batch_size, me.world_size * task.accumulate)
    if not batch_size:
        raise ValueError(f"data.batch_size must be at least ranks x task.accumulate, {me.world_size * task.accumulate}")
    if rest and me.rank == 0:
        print(f"data.batch_size does not divide among the ranks; using {cfg.data.batch_size - rest}")
    with orchestrate.rank_zero_first():
        train_set = instantiate(cfg.data.train)
        val_set = instantiate(cfg.data.val)
    sampler = balanced_sampler(train_set) if cfg.data.balanced else None
    batches = orchestrate.loader(train_set, batch_size, sampler, num_workers=cfg.data.workers)
    val_batches = orchestrate.loader(val_set, batch_size, train=False, num_workers=cfg.data.workers)
    model = instantiate(cfg.model, _convert_="all").to(me.device)
    dtype = _autocast_dtype(task.precision, me.device)
    autocast = torch.autocast(me.device.type, dtype, enabled=dtype is not None)

    if task.evaluate:
        step = orchestrate.Checkpoints(model=model).load(_checkpoint(task.evaluate, me))
        scores = _evaluate(model, val_batches, me.device, autocast)
        Reporter(me, 0).metrics(step, f"step {step}", **scores)
        return scores["val_accuracy"]

    if task.init_from:
        orchestrate.Checkpoints(model=model).load(_checkpoint(task.init_from, me))
    is_sharded = _is_sharded(task.parallel)
    parallel = _sharded(model, me) if is_sharded else DistributedDataParallel(model)
    task.total_steps = task.epochs * math.ceil(len(batches) / task.accumulate)  # type: ignore[arg-type]
    optimizer = instantiate(cfg.optimizer, model.parameters(), _convert_="all")
    scheduler = instantiate(cfg.scheduler, optimizer, _convert_="all") if cfg.get("scheduler") else None
    scaler = torch.amp.GradScaler(me.device.type, enabled=dtype is torch.float16)
    forward = torch.compile(parallel) if task.compile else parallel
    torch.manual_seed(cfg.seed + 1 + me.rank)  # Each rank has its own dropout.
    checkpoints = orchestrate.Checkpoints(
        keep=task.keep, model=model, optimizer=optimizer, scheduler=scheduler, scaler=scaler, batches=batches
    )
    keys = {"lr", "initial_lr", *cfg.optimizer}
    groups = [{key: value for key, value in group.items() if key in keys} for group in optimizer.param_groups]
    schedule = scheduler and scheduler.state_dict()
    step = checkpoints.load()
    if step:
        print(f"resuming from step {step}")
        if me.parent:
            _follow_new_config(optimizer, groups, scheduler, schedule, step)

    # Read once: a config look-up takes as long as a small layer.
    accumulate = task.accumulate
    clip = task.clip
    every = task.checkpoint_every
    epochs = task.epochs
    # Each item weighs the same in every step and at any world size. DDP divides by the world size.
    weight = 1 / (batch_size * accumulate)
    reporter = Reporter(me, task.total_steps)
    scores = {}
    while batches.epoch < epochs:
        epoch = batches.epoch
        loss_sum = torch.zeros((), device=me.device)
        items = 0
        remaining = iter(batches)
        while parts := list(itertools.islice(remaining, accumulate)):
            for index, (inputs, targets) in enumerate(parts, 1):
                inputs = inputs.to(me.device, non_blocking=True)
                targets = targets.to(me.device, non_blocking=True)
                syncs = index == len(parts) or is_sharded
                with contextlib.nullcontext() if syncs else parallel.no_sync():
                    with autocast:
                        loss = cross_entropy(forward(inputs), targets, reduction="sum")
                    scaler.scale(loss * weight).backward()
                loss_sum += loss.detach()
                items += len(targets)
            if clip:
                scaler.unscale_(optimizer)
                torch.nn.utils.clip_grad_norm_(model.parameters(), clip)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            if scheduler:
                scheduler.step()
            step += 1
            reporter.progress(step)

            stop = orchestrate.should_stop()
            due = stop or (every and step % every == 0)
            if due or step % _CHECK_LOSS_EVERY == 0:
                _require_finite(loss_sum, step)
            if due:
                checkpoints.save(step)
            if stop:
                print(f"\rsaved at step {step}, and stopping")
                return None

        _require_finite(loss_sum, step)
        total, count = _sum_over_ranks([loss_sum.item(), items], me.device)
        scores = _evaluate(model, val_batches, me.device, autocast)
        losses = {"loss": total / count} if count else {}
        reporter.metrics(step, f"epoch {epoch + 1}/{epochs}", **losses, **scores)
        checkpoints.save(step, score=scores["val_accuracy"])

    if not scores:  # The job was resumed at its very end.
        scores = _evaluate(model, val_batches, me.device, autocast)
        reporter.metrics(step, f"step {step}", **scores)
    return scores["val_accuracy"]


def _checkpoint(name: str, me: Any) -> Path:
    """A job that was made `--from` another may name that one's checkpoint, as in `best.pt`."""
    parents = me.parent and me.parent / "checkpoints" / name
    return Path(parents if parents and parents.exists() else name)


def _follow_new_config(optimizer: Any, groups: list[dict[str, Any]], scheduler: Any, schedule: Any, step: int) -> None:
    """The parent's checkpoint holds its learning rate and schedule too. Put this job's own in their place."""
    for group, configured in zip(optimizer.param_groups, groups, strict=True):
        group.update(configured)
    if scheduler:
        scheduler.load_state_dict(schedule)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # torch expects a step of the optimizer in between.
            for _ in range(step):
                scheduler.step()


@torch.no_grad()
def _evaluate(model: Any, batches: Any, device: torch.device, autocast: Any) -> dict[str, float]:
    for buffer in model.buffers():  # Each rank has its own batch norm statistics; the checkpoint has rank 0's.
        dist.broadcast(buffer, 0)
    model.eval()
    # The ranks of a sharded model must all call it equally often, and some may have a batch fewer.
    calls = _most_over_ranks(len(batches), device) if hasattr(model, "reshard") else 0
    sums = torch.zeros(3, dtype=torch.float64, device=device)
    for inputs, targets in batches:
        with autocast:
            scores = model(inputs.to(device)).float()
            targets = targets.to(device)
        sums[0] += cross_entropy(scores, targets, reduction="sum")
        sums[1] += (scores.argmax(1) == targets).sum()
        sums[2] += len(targets)
    for _ in range(len(batches), calls):
        model(torch.utils.data.default_collate([batches.dataset[0]])[0].to(device))
    if hasattr(model, "reshard"):
        model.reshard()
    model.train()
    loss, correct, count = _sum_over_ranks(sums.tolist(), device)
    return {"val_loss": loss / count, "val_accuracy": correct / count}


def _sum_over_ranks(values: list[float], device: torch.device) -> list[float]:
    sums = torch.tensor(values, dtype=torch.float64, device=device)
    dist.all_reduce(sums)
    return sums.tolist()


def _most_over_ranks(value: int, device: torch.device) -> int:
    most = torch.tensor(value, device=device)
    dist.all_reduce(most, dist.ReduceOp.MAX)
    return int(most)


def _is_sharded(parallel: str) -> bool:
    if parallel not in ("ddp", "fsdp"):
        raise ValueError(f"task.parallel is {parallel!r}. Set it to ddp or fsdp.")
    return parallel == "fsdp"


def _sharded(model: torch.nn.Module, me: Any) -> Any:
    """Each layer of a Sequential is gathered only while it runs."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(me.device.type, (me.world_size,))
    if isinstance(model, torch.nn.Sequential):
        for layer in model.children():
            if next(layer.parameters(), None) is not None:
                fully_shard(layer, mesh=mesh)
    return fully_shard(model, mesh=mesh)


def _require_finite(loss: torch.Tensor, step: int) -> None:
    if not loss.isfinite():
        raise FloatingPointError(
            f"the loss is not finite by step {step}. Lower optimizer.lr, set task.clip, or use task.precision=fp32: "
            "launch with --from and this job's folder."
        )


def _autocast_dtype(precision: str, device: torch.device) -> torch.dtype | None:
    if precision == "auto" and device.type == "cpu":
        precision = "fp32"
    elif precision == "auto":
        precision = "bf16" if torch.cuda.is_bf16_supported(False) else "fp16"
    if precision not in _PRECISIONS:
        raise ValueError(f"task.precision is {precision!r}. Set it to auto, {', '.join(_PRECISIONS)}.")
    return _PRECISIONS[precision]


class Reporter:
    """Shows a bar and a line an epoch on each rank, and logs the metrics on rank 0."""

    def __init__(self, me: Rank, total_steps: int) -> None:
        self._me = me
        self._total = max(1, total_steps)
        self._drawn = 0.0
        self._board: Any = None
        if me.rank == 0 and importlib.util.find_spec("tensorboard"):
            from torch.utils.tensorboard import SummaryWriter

            self._board = SummaryWriter(str(me.job_dir / "tensorboard"))
            atexit.register(self._board.close)

    def progress(self, step: int) -> None:
        if time.monotonic() - self._drawn > 0.2 or step == self._total:
            self._drawn = time.monotonic()
            bar = "#" * (20 * step // self._total)
            sys.stdout.write(f"\r[{bar:20}] step {step}/{self._total}")

    def metrics(self, step: int, title: str, **values: float) -> None:
        print("\r" + "  ".join([title, *(f"{name} {value:.4f}" for name, value in values.items())]))
        if self._me.rank == 0:
            orchestrate.log(step=step, **values)
        if self._board:
            for name, value in values.items():
                self._board.add_scalar(name, value, step)
