"""The data sets of conf/data, as pairs of an image and its class."""

import gzip
from pathlib import Path
from typing import Any

import numpy
import torch
from torch.utils.data import Dataset, WeightedRandomSampler


class Images(Dataset[tuple[torch.Tensor, int]]):
    """With `shift`, each image is moved at random by up to that many pixels."""

    def __init__(self, images: torch.Tensor, targets: list[int], shift: int) -> None:
        self.images = images
        self.targets = targets
        self.shift = shift

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        image = self.images[index]
        if self.shift:
            image = image.roll(torch.randint(-self.shift, self.shift + 1, (2,)).tolist(), (1, 2))
        return image, self.targets[index]


def digits(train: bool, shift: int = 0) -> Images:
    """Load 1,797 handwritten digits, of which every fifth is held out. digits.txt says where they are from."""
    table = numpy.loadtxt(Path(__file__).with_name("digits.csv.gz"), delimiter=",", dtype="float32")
    rows = torch.from_numpy(table[(numpy.arange(len(table)) % 5 != 0) == train])
    return Images(rows[:, :-1].reshape(-1, 1, 8, 8) / 16, rows[:, -1].long().tolist(), shift)


def fashion_mnist(folder: str, train: bool, shift: int = 0) -> Images:
    """Load Zalando Research's Fashion-MNIST, which has 60,000 training and 10,000 test images."""
    part = "train" if train else "t10k"
    images = _read_idx(Path(folder).expanduser(), f"{part}-images-idx3-ubyte")
    labels = _read_idx(Path(folder).expanduser(), f"{part}-labels-idx1-ubyte")
    return Images(images.unsqueeze(1).float().div_(255).sub_(0.286).div_(0.353), labels.tolist(), shift)


def _read_idx(folder: Path, name: str) -> torch.Tensor:
    path = next((path for path in (folder / f"{name}.gz", folder / name) if path.exists()), None)
    if path is None:
        raise FileNotFoundError(
            f"{folder} has no {name}.gz. Install Debian's dataset-fashion-mnist, or download the four files "
            "from https://github.com/zalandoresearch/fashion-mnist and set data.folder."
        )
    content = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    shape = numpy.frombuffer(content, ">u4", count=content[3], offset=4).tolist()
    return torch.frombuffer(bytearray(content), dtype=torch.uint8, offset=4 + 4 * len(shape)).reshape(shape)


def balanced_sampler(dataset: Any) -> WeightedRandomSampler:
    """Return a sampler that draws every class equally often."""
    known = getattr(dataset, "targets", None)
    targets = torch.as_tensor([int(dataset[i][1]) for i in range(len(dataset))] if known is None else known)
    return WeightedRandomSampler((1 / targets.bincount()[targets]).tolist(), len(targets))
