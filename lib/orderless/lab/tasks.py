"""The photo sets and subsets that the α-pooling experiments compare, by name."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

from orderless.lab.cub import Cub
from orderless.lab.drawn_birds import DrawnBirds
from orderless.lab.folders import imagenet, scenes15
from orderless.lab.listed import aircraft, indoor67, stanford40

TEN_ACTIONS = (  # every fourth, in alphabetical order
    *("applauding", "climbing", "drinking", "fixing a car", "looking through a microscope"),
    *("playing violin", "riding a bike", "shooting an arrow", "throwing frisby", "watching TV"),
)
TWENTY_VARIANTS = (
    *("747-200", "747-300", "767-400", "777-300", "A318", "A380", "BAE 146-300", "BAE-125"),
    *("CRJ-200", "CRJ-700", "DC-3", "DHC-8-100", "E-170", "EMB-120", "ERJ 135"),
    *("Embraer Legacy 600", "Falcon 2000", "Falcon 900", "Fokker 100", "MD-80"),
)
CUB = "CUB-200-2011 (Wah, Branson, Welinder, Perona, Belongie)"
ACTIONS, AIRCRAFT = "Stanford 40 (Yao et al.)", "FGVC-Aircraft (Maji et al.)"


def _cub(size: int, classes: range | None = None) -> tuple[Cub, Cub]:
    return Cub(train=True, classes=classes, size=size), Cub(train=False, classes=classes, size=size)


def _drawn(size: int, cue: str) -> tuple[DrawnBirds, DrawnBirds]:
    train = DrawnBirds(train=True, per_class=6, size=size, cue=cue)
    return train, DrawnBirds(train=False, per_class=3, size=size, cue=cue)


SETS: dict[str, tuple[str, Callable[[int], Any]]] = {
    "cub": (CUB, _cub),
    "cub-20": (f"{CUB}, classes 1–20", partial(_cub, classes=range(1, 21))),
    "actions": (ACTIONS, stanford40),
    "actions-10": (f"{ACTIONS}, 10 classes", partial(stanford40, classes=TEN_ACTIONS)),
    "aircraft": (AIRCRAFT, aircraft),
    "aircraft-20": (f"{AIRCRAFT}, 20 variants", partial(aircraft, classes=TWENTY_VARIANTS)),
    "indoor": ("MIT Indoor 67 (Quattoni, Torralba)", indoor67),
    "scenes": ("15 Scenes (Lazebnik, Schmid, Ponce), in place of MIT Indoor 67", scenes15),
    "imagenet": ("ImageNet (ILSVRC 2012)", imagenet),
    "drawn": ("Synthetic drawn birds, cued on the head", partial(_drawn, cue="head")),
    "drawn-belly": ("Synthetic drawn birds, cued on the belly", partial(_drawn, cue="belly")),
}


@dataclass(frozen=True)
class Task:
    """A field of each run. `per_class` caps the training and the test photos of each class."""

    data: str
    size: int
    per_class: tuple[int, int] | None = None

    @cache  # noqa: B019 (a task is a few numbers, and its sets hold only paths)
    def load(self) -> tuple[Any, Any]:
        """The training and test sets."""
        train, test = SETS[self.data][1](self.size)
        if self.per_class is None:
            return train, test
        return train.per_class(self.per_class[0]), test.per_class(self.per_class[1])

    def describe(self) -> str:
        cap = ", {} training and {} test photos a class"
        return SETS[self.data][0] + (cap.format(*self.per_class) if self.per_class else "")
