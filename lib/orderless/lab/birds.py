"""The bird data that each profile of the α-pooling notebooks uses."""

from dataclasses import dataclass
from functools import cache

from orderless.lab.cub import Cub
from orderless.lab.drawn_birds import DrawnBirds
from orderless.lab.study import Study

CUB = "CUB-200-2011 (Wah, Branson, Welinder, Perona, Belongie)"
DESCRIPTIONS = {"drawn": "Synthetic drawn birds", "cub-20": f"{CUB}, classes 1–20", "cub": CUB}
Birds = Cub | DrawnBirds


@dataclass(frozen=True)
class BirdSetup:
    """A field of each run, so that it is stored under its data, image size and backbone."""

    data: str
    size: int
    backbone: str

    def load(self) -> tuple[Birds, Birds]:
        """The training and test sets."""
        return _load(self.data, self.size)

    def describe(self) -> str:
        return f"{DESCRIPTIONS[self.data]}. Frozen {self.backbone} at {self.size} pixels."


def bird_setup(study: Study) -> BirdSetup:
    return study.pick(
        quick=BirdSetup("drawn", 160, "resnet18.a1_in1k"),
        standard=BirdSetup("cub-20", 448, "resnet18.a1_in1k"),
        paper=BirdSetup("cub", 448, "vgg16.tv_in1k"),
    )


@cache
def _load(data: str, size: int) -> tuple[Birds, Birds]:
    if data == "drawn":
        train = DrawnBirds(train=True, per_class=8, size=size)
        return train, DrawnBirds(train=False, per_class=3, size=size)
    classes = {"cub-20": range(1, 21), "cub": None}[data]
    return Cub(train=True, classes=classes, size=size), Cub(train=False, classes=classes, size=size)
