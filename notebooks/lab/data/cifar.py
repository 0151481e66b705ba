"""CIFAR-10 (Krizhevsky, Nair and Hinton), in its binary version."""

import hashlib
from functools import cache

import torch
import torch.nn.functional as F

from lab.data.download import DataError, downloaded_folder
from lab.data.in_memory import Images
from lab.data.mnist import load_digits
from lab.data.splits import Splits
from lab.paths import data_folder

URL = "https://www.cs.toronto.edu/~kriz/cifar-10-binary.tar.gz"
CHECKSUM = "md5:c32a1d4ab5d03f1284b67883e8d87530"
MD5 = {
    "data_batch_1.bin": "5dd7e06a14cb22eb9f671a540d1b7c25",
    "data_batch_2.bin": "5ea93a67294ea407fff1d09f752e9692",
    "data_batch_3.bin": "942cd6a4bcdd0dd3c604fbe906cb4421",
    "data_batch_4.bin": "ae636b3ba5c66a11e91e8cb52e771fcb",
    "data_batch_5.bin": "53f37980c15c3d472c316c40844f3f0d",
    "test_batch.bin": "803d5f7f4d78ea53de84dbe85f74fb6d",
}
DESCRIPTIONS = {
    "cifar-10": "CIFAR-10 (Krizhevsky, Nair, Hinton), 50,000 training and 10,000 test images",
    "mnist-sample": "300 training and 100 test digits from MNIST, in place of CIFAR-10",
}


@cache
def load_small_photos(name: str) -> Splits[Images]:
    """The training and test images, 3×32×32, of a set in `DESCRIPTIONS`."""
    if name == "mnist-sample":
        train, test = load_digits(name)
        return Splits(
            train=_like_cifar(train.per_class(30, seed=0)),
            test=_like_cifar(test.per_class(10, seed=0)),
        )
    *batches, last = MD5
    return Splits(_read(batches), _read([last]))


def _read(names: list[str]) -> Images:
    folder = downloaded_folder(URL, CHECKSUM, data_folder() / "cifar-10-batches-bin")
    content = bytearray()
    for name in names:
        batch = (folder / name).read_bytes() if (folder / name).is_file() else b""
        if hashlib.md5(batch).hexdigest() != MD5[name]:
            raise DataError(
                f"{folder / name} is missing or does not match its checksum. Restore it from "
                f'{URL}, or move its folder away to download anew, or use profile="quick".'
            )
        content += batch
    records = torch.frombuffer(content, dtype=torch.uint8).view(-1, 1 + 3 * 32 * 32)
    return Images(records[:, 1:].reshape(-1, 3, 32, 32), records[:, 0].long())


def _like_cifar(digits: Images) -> Images:
    return Images(F.pad(digits.pixels, (2, 2, 2, 2)).expand(-1, 3, -1, -1), digits.labels)
