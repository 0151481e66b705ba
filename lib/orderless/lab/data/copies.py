"""Copies of a photo, as they come about in real collections."""

import io
import random

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image, to_tensor

CHANGES = {
    "resized": "to between 40% and 80% of its sides",
    "recompressed": "as a JPEG of quality 30 to 70",
    "cropped": "by up to 5% at each edge",
}


def altered(image: Tensor, change: str, seed: int) -> Tensor:
    """Changed as `CHANGES` says, and read at the first size again."""
    chance, photo = random.Random(seed), to_pil_image(image)
    if change == "resized":
        zoom = chance.uniform(0.4, 0.8)
        copy = photo.resize((round(zoom * photo.width), round(zoom * photo.height)))
    elif change == "recompressed":
        photo.save(file := io.BytesIO(), "jpeg", quality=chance.randint(30, 70))
        copy = Image.open(file)
    else:
        left, top, right, bottom = (chance.uniform(0, 0.05) * side for side in 2 * photo.size)
        copy = photo.crop((left, top, photo.width - right, photo.height - bottom))
    return to_tensor(copy.resize(photo.size))
