"""A folder of photos for a reader who has not named one."""

from pathlib import Path

from torchvision.utils import save_image

from orderless.lab.drawn_birds import DrawnBirds
from orderless.lab.folders import scenes15_folder
from orderless.lab.paths import root


def example_folder(profile: str) -> tuple[Path, str]:
    """The folder, and its credit."""
    if profile != "quick":
        return scenes15_folder(), "15 Scenes (Lazebnik, Schmid, Ponce)"
    folder, birds = (
        root() / "build/quick/drawn birds",
        DrawnBirds(train=True, per_class=8, size=128),
    )
    for index in range(len(birds)):
        image, label = birds[index]
        path = folder / birds.class_names[label] / f"{index}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        save_image(image, path)
    return folder, "Synthetic drawn birds"
