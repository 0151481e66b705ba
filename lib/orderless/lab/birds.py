"""The bird data that each profile of the α-pooling notebooks uses."""

from dataclasses import dataclass

from orderless.lab.cub import Cub
from orderless.lab.drawn_birds import DrawnBirds
from orderless.lab.study import Study
from orderless.lab.tasks import Task

Birds = Cub | DrawnBirds


@dataclass(frozen=True)
class BirdSetup:
    """A field of each run, so that it is stored under its data, image size and backbone."""

    data: str
    size: int
    backbone: str

    def load(self) -> tuple[Birds, Birds]:
        """The training and test sets."""
        return Task(self.data, self.size).load()

    def describe(self) -> str:
        data = Task(self.data, self.size).describe()
        return f"{data}. Frozen {self.backbone} at {self.size} pixels."


def bird_setup(study: Study) -> BirdSetup:
    return study.pick(
        quick=BirdSetup("drawn", 160, "resnet18.a1_in1k"),
        standard=BirdSetup("cub-20", 448, "resnet18.a1_in1k"),
        paper=BirdSetup("cub", 448, "vgg16.tv_in1k"),
    )
