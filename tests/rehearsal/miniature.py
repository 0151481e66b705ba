"""A few synthetic images in the official layout of every data set."""

import gzip
import hashlib
import io
from functools import partial
from zipfile import ZipFile

import numpy as np
from PIL import Image
from torchvision.transforms.functional import to_pil_image

from lab.data import cifar, mnist, omniglot
from lab.data.drawn_birds import DrawnBirds

PER_CLASS = {"train": 3, "test": 2}
BIRDS = DrawnBirds(train=True, per_class=99, size=128)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    if isinstance(content, list):
        content = "".join(f"{line}\n" for line in content).encode()
    path.write_bytes(content)


def photos(names, split, path_of):
    """Save some drawn birds for each class, and return their (class, number)."""
    first = 10 * (split == "test")
    found = [(name, first + n) for name in names for n in range(PER_CLASS[split])]
    for name, number in found:
        path = path_of(name, number)
        path.parent.mkdir(parents=True, exist_ok=True)
        lap, start = divmod(99 * names.index(name), len(BIRDS))  # more names than kinds of bird
        to_pil_image(BIRDS[start + 15 * lap + number][0]).resize((160, 128)).save(path)
    return found


def actions(data):
    root = data / "Stanford40"
    for split in PER_CLASS:
        found = photos(
            ["fixing_a_car", "climbing"], split, lambda c, n: root / f"JPEGImages/{c}_{n:03}.jpg"
        )
        write(root / f"ImageSplits/{split}.txt", [f"{c}_{n:03}.jpg" for c, n in found])


def aircraft(data):
    root, ids = data / "fgvc-aircraft-2013b/data", {"BAE 146-300": 100, "F/A-18": 200}
    for split, name in [("train", "trainval"), ("test", "test")]:
        found = photos([*ids], split, lambda c, n: root / f"images/{ids[c] + n:07}.jpg")
        write(root / f"images_variant_{name}.txt", [f"{ids[c] + n:07} {c}" for c, n in found])


def indoor(data):
    root = data / "MIT67"
    for split in PER_CLASS:
        found = photos(["art_studio", "bar"], split, lambda c, n: root / f"Images/{c}/{n}.jpg")
        write(root / f"{split.title()}Images.txt", [f"{c}/{n}.jpg" for c, n in found])


def class_folders(data, name, test):
    photos(["n01", "n02"], "train", lambda c, n: data / name / f"train/{c}/{n}.JPEG")
    photos(["n01", "n02"], "test", lambda c, n: data / name / f"{test}/{c}/{n}.JPEG")


def cub(data, classes=2):
    root, names = data / "CUB_200_2011", ["001.Red_Bird", "002.Blue_Bird"]
    names += [f"{number:03}.Bird_{number}" for number in range(3, classes + 1)]
    found = [
        (name, number, int(split == "train"))
        for split in PER_CLASS
        for name, number in photos(names, split, lambda c, n: root / f"images/{c}/{n}.jpg")
    ]
    columns = {
        "classes.txt": names,
        "images.txt": [f"{name}/{number}.jpg" for name, number, _ in found],
        "image_class_labels.txt": [names.index(name) + 1 for name, *_ in found],
        "train_test_split.txt": [trained for *_, trained in found],
        "bounding_boxes.txt": ["20 20 120 85"] * len(found),
        "parts/parts.txt": ["back", "beak", "belly"],
    }
    for file, values in columns.items():
        write(root / file, [f"{number} {value}" for number, value in enumerate(values, 1)])
    points = ["1 70 60 1", "2 105 40 1", "3 85 85 1"]
    write(root / "parts/part_locs.txt", [f"{n + 1} {p}" for n in range(len(found)) for p in points])


def digits(data):
    train, test = mnist.load_digits("mnist-sample")
    for prefix, split, copies in [("train", train, 3), ("t10k", test, 1)]:
        for name, header, values in [
            ("images-idx3", 16, split.pixels),
            ("labels-idx1", 8, split.labels.byte()),
        ]:
            content = gzip.compress(bytes(header) + values.numpy().tobytes() * copies, 1)
            write(data / f"MNIST/raw/{prefix}-{name}-ubyte.gz", content)


def small_photos(data):
    noise = np.random.default_rng(0)
    for label, name in enumerate(cifar.MD5):
        write(data / "cifar-10-batches-bin" / name, bytes([label]) + noise.bytes(3 * 32 * 32))


def characters(data):
    root, noise = data / "omniglot-py", np.random.default_rng(0)
    for archive, split, count in zip(omniglot.MD5, ["trainval", "test"], [8, 5], strict=True):
        names = [f"{split.title()}/character{number:02}" for number in range(count)]
        lines = [f"{name}/rot{degrees:03}" for name in names for degrees in (0, 90, 180, 270)]
        write(root / f"splits/vinyals/{split}.txt", lines)
        write(root / f"splits/vinyals/{'val' if split == 'test' else 'train'}.txt", lines)
        with ZipFile(root / archive, "w") as file:
            for name, number in ((name, number) for name in names for number in range(20)):
                Image.fromarray(noise.random((15, 15)) > 0.2).save(png := io.BytesIO(), "png")
                file.writestr(f"{archive[:-4]}/{name}/{number:02}.png", png.getvalue())


scenes = partial(class_folders, name="Scene15", test="test")
imagenet = partial(class_folders, name="ImageNet", test="val")
EVERY_SET = [actions, aircraft, indoor, scenes, imagenet, cub, digits, small_photos, characters]


def trust(data, setitem):
    """Have the readers expect the checksums of whichever of these files exist."""
    for checksums, pattern in [
        (mnist.MD5, "MNIST/raw/{}"),
        (cifar.MD5, "cifar-10-batches-bin/{}"),
        (omniglot.SPLIT_MD5, "omniglot-py/splits/vinyals/{}.txt"),
    ]:
        for name in checksums:
            if (path := data / pattern.format(name)).exists():
                setitem(checksums, name, hashlib.md5(path.read_bytes()).hexdigest())
