"""Learns from torch's internals which collective a rank waits in. tests/job/patches/test_internals.py checks them."""

import json
import math
import os
import re
import sys
import threading
import weakref
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from orchestrate.job.messages import Collective

_RECORDERS = {"gloo": "_dump_fr_trace_json", "nccl": "_dump_nccl_trace_json"}
_EQUAL_ON_ALL_RANKS = re.compile(
    r"all_?reduce|broadcast|_?all_?gather_(base|into_tensor)|_?reduce_scatter_(base|tensor)"
)
_transfers: "weakref.WeakKeyDictionary[Any, tuple[str, str, int]]" = weakref.WeakKeyDictionary()
_posted: Counter[tuple[str, str, int]] = Counter()  # Each transfer has been asked for so many times.
_awaited: dict[int, tuple[str, str, int] | None] = {}  # Each of these threads waits for that transfer.


def install() -> None:
    """The flight recorder has neither gloo's sends and receives nor waits at a store, so those get a frame of ours."""
    import torch.distributed as dist

    _world().pg_names.keys()  # Each send and receive will read this.
    group = dist.ProcessGroup
    work = dist.Work
    store = dist.Store
    replacements = {
        (group, "send"): _noting_peer("send", group.send),
        (group, "recv"): _noting_peer("recv", group.recv),
        (work, "wait"): _visible("work.wait", work.wait),
        (store, "get"): _visible("store.get", store.get),
        (store, "wait"): _visible("store.wait", store.wait),
    }
    for (owner, name), replacement in replacements.items():
        setattr(owner, name, replacement)


def _noting_peer(name: str, original: Any) -> Any:
    def transfer(group: Any, *args: Any, **kwargs: Any) -> Any:
        work = original(group, *args, **kwargs)
        if len(args) > 1:
            key = (name, _name_of(group), args[1])
            _posted[key] += 1
            if work is not None:  # The parts of a batch have none.
                _transfers[work] = key
        return work

    return transfer


def _visible(label: str, original: Any) -> Any:
    def blocking_call(subject: Any, *args: Any, **kwargs: Any) -> Any:
        thread = threading.get_ident()
        _awaited[thread] = _transfers.get(subject) if label == "work.wait" else None
        try:
            return original(subject, *args, **kwargs)
        finally:
            _awaited.pop(thread, None)

    blocking_call.__code__ = blocking_call.__code__.replace(co_name=label)
    return blocking_call


def _world() -> Any:
    return getattr(sys.modules.get("torch.distributed.distributed_c10d"), "_world", None)


def _name_of(group: Any) -> str:
    return str(_world().pg_names.get(group, ""))


def _members() -> dict[str, list[int]]:
    """Return each group's ranks, by its name, in the order in which the group numbers them."""
    return {_name_of(group): sorted(ranks, key=ranks.get) for group, ranks in list(_world().pg_group_ranks.items())}


def _flight_record(backend: str, entries: bool) -> dict[str, Any]:
    """Return the backend's flight record, or an empty one if this torch keeps none."""
    c10d = sys.modules.get("torch._C._distributed_c10d") if _world() and _world().pg_names else None
    dump = getattr(c10d, _RECORDERS[backend], None)
    return json.loads(dump(includeCollectives=entries)) if dump else {}


def counts() -> dict[str, list[int]]:
    """Return the numbers of the last call that was entered and of the last that finished, by group. It is cheap.

    NCCL's watchdog notes the second only every 100 ms. Without a watchdog, neither moves.
    """
    return {
        f"{backend} {id}": [max(0, int(status[f"last_{what}_collective"])) for what in ("enqueued", "completed")]
        for backend in _RECORDERS
        for id, status in (_flight_record(backend, entries=False).get("pg_status") or {}).items()
    }


def observe(main_thread: int) -> dict[str, Any]:
    """Return the fields of a Sample that tell where the rank with this main thread stands among the others."""
    if not (_world() and _world().pg_names):
        return {}
    members = _members()
    nccls = _nccl_entries()
    found = read_entries([*_flight_record("gloo", entries=True).get("entries", []), *nccls], members)
    found["transfers"] = {
        Collective(name, None, group, peer=_in_job(peer, members.get(group, []))).route: count
        for (name, group, peer), count in _posted.copy().items()
    }
    if nccls and not _has_watchdog():  # Then only this shows that the rank makes calls.
        found["latest_call"] = nccls[-1]["time_created_ns"]
    if transfer := _awaited.get(main_thread):
        name, group, peer = transfer
        found["collective"] = Collective(name, None, group, peer=_in_job(peer, members.get(group, [])))
    return found


def _nccl_entries() -> list[dict[str, Any]]:
    """The dump asks CUDA about each entry's event, which would open a context on this thread's device, GPU 0."""
    if not (_has_watchdog() or _is_on("TORCH_NCCL_CUDA_EVENT_CACHE", default=True)):
        return []  # The entries point to events that have been freed.
    torch = sys.modules["torch"]
    if torch.cuda.is_initialized():
        in_use = [index for index in range(torch.cuda.device_count()) if torch._C._cuda_hasPrimaryContext(index)]
        if not in_use:
            return []
        torch.cuda.set_device(in_use[0])
    return list(_flight_record("nccl", entries=True).get("entries", []))


def _has_watchdog() -> bool:
    return not _is_on("TORCH_NCCL_BLOCKING_WAIT", default=_is_on("NCCL_BLOCKING_WAIT", default=False))


def _is_on(variable: str, default: bool) -> bool:
    """Read a switch as torch does."""
    return os.environ.get(variable, str(default)).lower() in ("1", "y", "yes", "t", "true")


def read_entries(entries: Sequence[Mapping[str, Any]], members: Mapping[str, list[int]]) -> dict[str, Any]:
    """Find the oldest call that has not finished."""
    entered: dict[str, int] = {}
    for entry in entries:
        if not entry["is_p2p"]:  # Sends and receives are counted apart.
            group = entry["process_group"][0]
            entered[group] = max(entered.get(group, 0), entry["collective_seq_id"])
    calls = _calls(entries)
    opened = [call for call in calls if not call[-1].get("retired", True)]
    if not _has_watchdog():
        # Nothing retires NCCL's entries then. Each reuses the event of those before, so only the latest's state holds.
        latest = [call for call in calls if _is_nccls(call[-1])][-1:]
        opened = [call for call in opened if not _is_nccls(call[-1])]
        opened += [call for call in latest if call[-1]["state"] != "completed"]
    oldest = min(opened, key=lambda call: call[0]["time_created_ns"], default=None)
    collective = _wait_in(oldest, members) if oldest else None
    return {"collective": collective, "entered": entered, "finished_collectives": len(calls) - len(opened)}


def _is_nccls(entry: Mapping[str, Any]) -> bool:
    return bool(entry["profiling_name"].startswith("nccl:"))


def _calls(entries: Sequence[Mapping[str, Any]]) -> list[list[Mapping[str, Any]]]:
    """Return the entries of each call. A coalesced one has its parts and then its parent, which alone is retired."""
    calls: dict[object, list[Mapping[str, Any]]] = {}
    for index, entry in enumerate(entries):
        number = entry.get("p2p_seq_id" if entry["is_p2p"] else "collective_seq_id")
        key = (entry["process_group"][0], entry["is_p2p"], number) if _is_nccls(entry) else index
        calls.setdefault(key, []).append(entry)
    return list(calls.values())


def _wait_in(call: list[Mapping[str, Any]], members: Mapping[str, list[int]]) -> Collective:
    named = [entry for entry in call if not entry["profiling_name"].endswith("coalesced")]
    parts = [_collective(entry, members) for entry in named or call]
    batch = [(part.name, part.peer) for part in parts if part.peer is not None]
    if len(batch) < 2:
        return parts[0]
    # The record does not say which part is unfinished. A small send needs no receiver, so a receive is the likelier.
    return replace(min(parts, key=lambda part: part.name != "recv"), batch=batch)


def _in_job(rank_in_group: int, ranks: list[int]) -> int:
    return ranks[rank_in_group] if rank_in_group < len(ranks) else rank_in_group


def _collective(entry: Mapping[str, Any], members: Mapping[str, list[int]]) -> Collective:
    name = entry["profiling_name"].partition(":")[2]
    group = entry["process_group"][0]
    ranks = members.get(group, [])
    if transfer := re.fullmatch(r"(send|recv) \d+(?:->|<-)(\d+)", name):  # The numbers count within the group.
        return Collective(transfer[1], None, group, peer=_in_job(int(transfer[2]), ranks))
    sizes = ""
    if _EQUAL_ON_ALL_RANKS.fullmatch(name):
        sizes = f"{sum(map(math.prod, entry['input_sizes']))} {'/'.join(sorted(set(entry['input_dtypes'])))} elements"
    is_whole_job = len(ranks) == max(map(len, members.values()), default=0)
    return Collective(name, entry["collective_seq_id"], group, [] if is_whole_job else sorted(ranks), sizes=sizes)
