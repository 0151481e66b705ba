"""Copies of a photo, as they come about in real collections."""

import io
import random

from PIL import Image
from torch import Tensor
from torchvision.transforms.functional import to_pil_image, to_tensor

CHANGES = {
    "resized": "to between 40% and 80% of its sides",
    "recompressed": "as a JPEG of quality 30 to 70",
    "cropped": "by up to 15% at each edge",
    "mirrored or turned": "in one of the seven ways that keep every pixel",
    "rotated": "by 2° to 10°, with black corners",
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
    elif change == "mirrored or turned":
        copy = photo.transpose(chance.choice(list(Image.Transpose)))
    elif change == "rotated":
        degrees = chance.choice([-1, 1]) * chance.uniform(2, 10)
        copy = photo.rotate(degrees, Image.Resampling.BILINEAR)
    else:
        left, top, right, bottom = (chance.uniform(0, 0.15) * side for side in 2 * photo.size)
        copy = photo.crop((left, top, photo.width - right, photo.height - bottom))
    return to_tensor(copy.resize(photo.size))
