"""Stands in for NCCL's flight recorder, as ProcessGroupNCCL.cpp and FlightRecorderDetail.hpp have it behave."""

import json


class Recorder:
    """It is one rank's, for one group. Calls are made by the CPU, `finish`ed by the GPU, and then `look`ed at."""

    def __init__(self, rank=0, has_watchdog=True):
        self.rank = rank
        self.has_watchdog = has_watchdog
        self.entries, self.works = [], []  # The parts of a batch are entries without a work.
        self.numbers = {"collective_seq_id": 0, "p2p_seq_id": 0}
        self.status = {"last_enqueued_collective": -1, "last_completed_collective": -1}

    def all_reduce(self):
        self.numbers["collective_seq_id"] += 1
        return self._enqueue(self._record("all_reduce", is_p2p=False))

    def batch(self, *transfers):
        self.numbers["p2p_seq_id"] += 1
        for name, peer in transfers:
            self._record(f"{name} {self.rank}{'->' if name == 'send' else '<-'}{peer}", is_p2p=True)
        return self._enqueue(self._record("coalesced", is_p2p=True))

    def finish(self):
        for work in self.works:
            work["state"] = "completed"
        return self

    def look(self):
        for work in self.works:
            if self.has_watchdog and work["state"] == "completed":
                work["retired"], self.status["last_completed_collective"] = True, self._number(work)
        return self

    def dump(self, includeCollectives):
        status = {name: str(number) for name, number in self.status.items()}
        return json.dumps({"pg_status": {"0": status}, "entries": self.entries if includeCollectives else []})

    def _record(self, name, is_p2p):
        self.entries.append(
            {"process_group": ["0", "default_pg"], "profiling_name": f"nccl:{name}", "is_p2p": is_p2p}
            | {"input_sizes": [[4]], "input_dtypes": ["Float"], "time_created_ns": len(self.entries)}
            | {"retired": False, "state": "scheduled", **self.numbers}
        )
        return self.entries[-1]

    def _enqueue(self, work):
        self.works.append(work)
        if self.has_watchdog:
            self.status["last_enqueued_collective"] = self._number(work)
        else:  # No list keeps the earlier works alive, so this one has got their event from the cache.
            for earlier in self.works:
                earlier["state"] = "scheduled"
        return self

    def _number(self, work):
        return work["p2p_seq_id" if work["is_p2p"] else "collective_seq_id"]
