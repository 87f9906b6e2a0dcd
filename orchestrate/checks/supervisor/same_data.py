"""`same_batches` and `same_augmentation`: compares what the ranks have read, and what their workers have drawn."""

from collections import defaultdict
from collections.abc import Mapping

from orchestrate.checks.reports import Batches, Draws, TrainingLoader
from orchestrate.runs.records import Finding
from orchestrate.util.words import numbered


def same_batches(by_rank: Mapping[int, Batches]) -> Finding | None:
    """Equal inputs with different losses are no mistake: such a model divides its input among the ranks itself."""
    alike = defaultdict(list)
    for rank, batches in sorted(by_rank.items()):
        alike[batches.data, batches.losses].append(rank)
    ranks = max(alike.values(), key=len)
    if len(ranks) < 2:
        return None
    batches = by_rank[ranks[0]]
    message = (
        f"in steps 1 to {batches.steps}, {numbered('rank', ranks)} trained on the same data ({batches.line}), so they "
        "repeat each other's work. Give the loader a DistributedSampler, shard a stream by rank, or add the rank to "
        "the seed with which batches are drawn."
    )
    return Finding("same_batches", 1, ranks, message)


class Workers:
    """Joins each worker's draws with its rank's word that the loader serves a training."""

    def __init__(self) -> None:
        self._draws: dict[tuple[int, int], Draws] = {}  # By the rank and the seed.
        self._loaders: dict[tuple[int, int], TrainingLoader] = {}
        self._users: dict[tuple[str, str], dict[int, int]] = defaultdict(dict)  # Each state's ranks, with their seeds.
        self._finding: Finding | None = None
        self._has_news = False

    def add(self, rank: int, report: Draws | TrainingLoader) -> None:
        key = (rank, report.seed)
        if isinstance(report, Draws):
            self._draws[key] = report
        else:
            self._loaders.setdefault(key, report)
        if key in self._draws and key in self._loaders:
            self._has_news = True
            for state in self._draws[key].states.items():
                self._users[state][rank] = report.seed

    def finding(self) -> Finding | None:
        if self._has_news:
            self._has_news = False
            self._finding = self._compare()
        return self._finding

    def _compare(self) -> Finding | None:
        """Ranks that load the very same items may have to agree in their draws too, as under tensor parallelism."""
        for (generator, _), seeds in self._users.items():
            if len({self._draws[key].items for key in seeds.items()}) < 2:
                continue
            ranks = sorted(seeds)
            key = (ranks[0], seeds[ranks[0]])
            loader = self._loaders[key]
            message = (
                f"from step {loader.step} on, the loader workers of {numbered('rank', ranks)} drew the same random "
                f"numbers from {generator} for {self._draws[key].dataset} ({loader.line}), so the ranks augment "
                "alike. Add the rank to the seed, as in `torch.manual_seed(seed + rank)`, and to any seed in "
                "`worker_init_fn` or in the dataset. Under Lightning, call `seed_everything(seed, workers=True)`."
            )
            return Finding("same_augmentation", loader.step, ranks, message)
        return None
