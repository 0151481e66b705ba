"""ciFAIR (Barz and Denzler): CIFAR-10's test photos that people found again in its training set."""

from typing import NamedTuple

import pandas as pd
import torch
from torch.utils.data import TensorDataset

from lab.data.cifar import load_small_photos
from lab.data.download import download
from lab.paths import data_folder

COMMIT = "4c2764277f5fda8fec6784a78c1818eab13236c5"
URL = f"https://raw.githubusercontent.com/cvjena/cifair/{COMMIT}/meta/duplicates_cifar10.csv"
CHECKSUM = "md5:23d9ffb6b69d69ef171c5f875839bb8a"
VERY_SIMILAR = 2  # the judgement for two different shots


class Judged(NamedTuple):
    train: TensorDataset
    test: TensorDataset
    pairs: pd.DataFrame  # with the columns train, test and same_shot


def load_judged(name: str) -> Judged:
    """Of "cifar-10". For "mnist-sample", ten test digits are replaced by training ones."""
    train, test = (TensorDataset(*each.batch(slice(None))) for each in load_small_photos(name))
    if name == "mnist-sample":
        # The sample is sorted by class, but any first part of CIFAR-10 has every class.
        train = TensorDataset(*train[torch.arange(len(train)).view(10, -1).T.flatten()])
        first = torch.arange(10)
        test.tensors[0][first] = train.tensors[0][first]
        return Judged(train, test, pd.DataFrame({"train": first, "test": first, "same_shot": True}))
    table = pd.read_csv(download(URL, CHECKSUM, data_folder() / "ciFAIR/duplicates_cifar10.csv"))
    same_shot = table.Judgment != VERY_SIMILAR
    pairs = pd.DataFrame({"train": table.TrainID, "test": table.TestID, "same_shot": same_shot})
    return Judged(train, test, pairs)
