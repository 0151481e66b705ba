"""What every reader of a data set returns."""

from typing import Generic, NamedTuple, TypeVar

Data = TypeVar("Data")


class Splits(NamedTuple, Generic[Data]):
    train: Data
    test: Data
