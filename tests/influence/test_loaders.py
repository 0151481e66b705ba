"""Loaders, transforms and photos, as people have them from training."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch import nn
from torch.testing import assert_close
from torch.utils import data as torch_data
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import ImageFolder

from orderless import Explainer

pytestmark = pytest.mark.filterwarnings("ignore:the model gets", "ignore:the images' normalisation")
NORMALIZE = transforms.Normalize([0.4, 0.5, 0.6], [0.2, 0.3, 0.1])
EVALUATION = transforms.Compose([transforms.CenterCrop(16), transforms.ToTensor(), NORMALIZE])
TRAINING = transforms.Compose([transforms.RandomCrop(16), transforms.ToTensor(), NORMALIZE])


@pytest.fixture
def model():
    return nn.Sequential(nn.Conv2d(3, 4, 4, 4), nn.ReLU(), nn.Flatten(), nn.Linear(64, 2))


@pytest.fixture
def root(tmp_path):
    chance = np.random.default_rng(0)
    for number in range(8):
        folder = tmp_path / "photos" / ("gull", "tern")[number % 2]
        folder.mkdir(parents=True, exist_ok=True)
        pixels = chance.integers(256, size=(20, 24, 3), dtype=np.uint8)
        Image.fromarray(pixels).save(folder / f"{number}.png")
    return tmp_path / "photos"


def fit(model, data, **options):
    return Explainer.fit(model, data, progress=False, l2=1e-2, **options)


def random_states():
    return random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()


def test_transform_replaces_the_augmentation_and_leaves_all_else_alone(model, root, tmp_path):
    generator = torch.Generator().manual_seed(5)
    augmented = ImageFolder(root, TRAINING)
    loader = DataLoader(Subset(augmented, range(8)), 3, True, drop_last=True, generator=generator)
    before = random_states(), generator.get_state().tolist()
    explainer = fit(model, loader, transform=EVALUATION)
    e = explainer.explain(root / "gull/0.png")
    repr(e)
    assert (random_states(), generator.get_state().tolist()) == before
    assert augmented.transform is TRAINING and explainer.train_set is loader

    plain = fit(model, ImageFolder(root, EVALUATION))
    assert_close(explainer.descriptors, plain.descriptors)
    assert explainer.class_names == ["gull", "tern"]
    explainer.save(tmp_path / "saved")
    loaded = Explainer.load(tmp_path / "saved", model, loader, transform=EVALUATION)
    assert repr(loaded.explain(root / "gull/0.png")) == repr(e)


def test_without_transform_each_item_has_one_draw(model, root):
    def jitter(image):
        return TRAINING(image) + random.random() + np.random.rand()

    first = fit(model, ImageFolder(root, jitter))
    jitter(Image.new("RGB", (20, 20)))  # moves all three generators on
    second = fit(model, ImageFolder(root, jitter))
    assert_close(first.descriptors, second.descriptors)
    assert first.example(3).label == 0
    with pytest.raises(ValueError, match=r"is random, as for training\. Pass transform="):
        first.explain(root / "gull/0.png")


def test_a_photo_goes_through_the_data_sets_own_transform(model, root, tmp_path):
    explainer = fit(model, ImageFolder(root, EVALUATION))
    photo = Image.open(root / "tern/1.png")
    tensor = EVALUATION(photo)
    exif = Image.Exif()
    exif[0x0112] = 6  # as a phone held upright saves it
    photo.rotate(90, expand=True).save(tmp_path / "turned.png", exif=exif)
    forms = [photo, photo.convert("RGBA"), str(root / "tern/1.png"), tmp_path / "turned.png"]
    for given in (*forms, tensor, tensor[None]):
        assert_close(explainer.explain(given).logits, model(tensor[None])[0])
    with pytest.raises(ValueError, match="more than 8 bits"):
        explainer.explain(Image.new("I;16", (20, 20), 9000))


def test_a_transform_that_is_not_all_of_the_preparation_is_not_trusted(model, root):
    class Scaled(ImageFolder):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image.mul_(2), label

    for data in (Scaled(root, EVALUATION), list(ImageFolder(root, EVALUATION))):
        with pytest.raises(ValueError, match="does not show how it prepares a photo"):
            fit(model, data).explain(root / "gull/0.png")


def test_transform_prepares_what_is_no_tensor_yet(model, root):
    ready = ImageFolder(root, EVALUATION)
    expected = fit(model, ready)
    for data in (ImageFolder(root), ready.samples, list(ready)):
        explainer = fit(model, data, transform=EVALUATION)
        assert_close(explainer.descriptors, expected.descriptors)
        assert_close(explainer.explain(ready.samples[0][0]).logits, model(ready[0][0][None])[0])
    assert explainer.predict([path for path, _ in ready.samples]).equal(expected.predict(ready))
    with pytest.raises(ValueError, match="taken as they are"):
        fit(model, list(ready), transform=NORMALIZE)


SOME = [0, 2, 5, 7]
SAMPLERS = {
    "subset": lambda: {"sampler": torch_data.SubsetRandomSampler(SOME)},
    "list": lambda: {"sampler": SOME},
    "weights": lambda: {"sampler": torch_data.WeightedRandomSampler([1, 0, 9, 0, 0, 2, 0, 1], 2)},
    "batches": lambda: {"batch_sampler": [SOME[:2], SOME[2:]]},
}


@pytest.mark.parametrize("sampler", SAMPLERS)
def test_a_sampler_says_which_items_are_the_training_set(model, root, sampler):
    photos = ImageFolder(root, EVALUATION)
    explainer = fit(model, DataLoader(photos, **SAMPLERS[sampler]()))
    assert_close(explainer.descriptors, fit(model, Subset(photos, SOME)).descriptors)
    assert explainer.examples.name(2) == "tern/3.png"


def test_a_sampler_that_draws_other_items_each_time_is_refused(model, root):
    class Few(torch_data.Sampler):
        def __iter__(self):
            return iter(torch.randperm(8)[:4].tolist())

    with pytest.raises(ValueError, match="Few draws other items in every epoch"):
        fit(model, DataLoader(ImageFolder(root, EVALUATION), sampler=Few()))


def test_a_collate_function_prepares_the_training_set_and_new_photos(model, root):
    def collate(items):
        images = torch.stack([EVALUATION(photo) for photo, _ in items])
        return {"pixel_values": images, "labels": torch.tensor([1 - y for _, y in items])}

    explainer = fit(model, DataLoader(ImageFolder(root), 4, collate_fn=collate))
    plain = fit(model, ImageFolder(root, EVALUATION))
    assert_close(explainer.descriptors, plain.descriptors)
    assert explainer.labels.equal(1 - plain.labels)
    assert_close(*(each.explain(root / "gull/0.png").logits for each in (explainer, plain)))
    assert_close(explainer.describe(root / "gull/0.png").descriptors, plain.descriptors[:1])


def test_a_few_named_classes_get_the_models_numbers(model, root, tmp_path):
    model[-1], photos = nn.Linear(64, 4), ImageFolder(root, EVALUATION)
    fit(model, photos, class_names=["auk", "tern", "owl", "gull"]).save(tmp_path / "saved")
    explainer = Explainer.load(tmp_path / "saved", model, photos)
    assert explainer.labels.tolist() == [3] * 4 + [1] * 4
    assert explainer.describe(photos, labelled=True).labels.equal(explainer.labels)


def test_a_tensor_subclass_is_a_tensor(model):
    class Tagged(torch.Tensor):
        def new_empty(self, size):
            raise AssertionError

    images = torch.rand(6, 3, 16, 16)
    explainer = fit(model, [(image.as_subclass(Tagged), k % 2) for k, image in enumerate(images)])
    assert_close(explainer.explain(images[0].as_subclass(Tagged)).logits, model(images[:1])[0])


@pytest.mark.parametrize("channels", [1, 2, 3, 5])
@pytest.mark.parametrize(("shift", "scale"), [(0.13, 0.31), (0, 1e-4), (0, 1e3), (-50, 1)])
def test_any_normalisation_is_drawn_visibly(channels, shift, scale):
    model = nn.Sequential(nn.Conv2d(channels, 2, 4, 4), nn.AdaptiveMaxPool2d(1), nn.Flatten())
    ramp = torch.linspace(0, 0.8, 16)
    data = [((ramp + 0.2 * torch.rand(channels, 16, 16) - shift) / scale, k % 2) for k in range(6)]
    shown = fit(model, data).explain(data[0][0]).image.clamp(0, 1)
    assert shown.shape == (3, 16, 16) and shown[..., -1].mean() - shown[..., 0].mean() > 0.5


def test_a_transform_is_found_in_a_wrapper_under_any_name(model, root):
    class Wrapper(torch_data.Dataset):
        def __init__(self, augment):
            self.photos, self.augment = ImageFolder(root), augment

        def __len__(self):
            return len(self.photos)

        def __getitem__(self, index):
            photo, label = self.photos[index]
            return self.augment(photo), label

    explainer = fit(model, torch_data.ConcatDataset([Wrapper(TRAINING)]), transform=EVALUATION)
    assert_close(explainer.descriptors, fit(model, ImageFolder(root, EVALUATION)).descriptors)
    two_stages = Wrapper(EVALUATION)
    two_stages.photos = ImageFolder(root, transforms.Grayscale(3))
    two_stages.transform = TRAINING  # never called
    for explainer in (fit(model, two_stages), fit(model, two_stages, transform=EVALUATION)):
        assert_close(
            explainer.explain(root / "gull/0.png").logits, model(two_stages[0][0][None])[0]
        )
    with pytest.raises(ValueError, match="no `transform` attribute to replace"):
        fit(model, Wrapper(TRAINING.__call__), transform=EVALUATION)
