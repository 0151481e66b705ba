import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image
from torch.testing import assert_close

from orderless import AlphaNet, Explainer
from orderless.folder import load, save, survey

BACKBONE, OPTIONS = "test_resnet", {"dim": 64, "learn": False}


@pytest.fixture
def explainer(add, tmp_path):
    add("=é", 4), add("b", 4)
    photos = survey(tmp_path / "photos", tmp_path / "work", 48, progress=False).train
    net = AlphaNet.from_timm(BACKBONE, 2, pretrained=False, alpha=2.5, **OPTIONS)
    explainer = Explainer.fit(net, photos, l2=1e-3, class_names=photos.class_names, progress=False)
    save(explainer, tmp_path / "saved", BACKBONE, **OPTIONS)
    return explainer


@pytest.mark.slow
def test_the_manuals_lines_work_in_a_new_process_without_the_photos(explainer, add, tmp_path):
    add(".", 1, ".jpg")[0].rename(tmp_path / "new photo.jpg")
    expected = explainer.explain(explainer.train_set.read(tmp_path / "new photo.jpg"))
    (tmp_path / "saved").rename(tmp_path / "photos-explained")
    for name in ("photos", "work"):
        shutil.rmtree(tmp_path / name)
    manual = (Path(__file__).parents[2] / "docs/your-images.md").read_text("utf-8")
    lines = re.search(r"```python\n(.*?)```", manual, re.DOTALL)[1].replace("~/", "")
    command = [sys.executable, "-c", f"{lines}\nprint(e.logits.tolist())"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    name, logits = done.stdout.splitlines()
    assert name == explainer.class_names[expected.prediction]
    assert_close(json.loads(logits), expected.logits.tolist(), rtol=1e-3, atol=1e-4)
    assert (tmp_path / "why.png").exists()


def test_a_failed_save_leaves_the_old_model_and_a_good_one_replaces_it(
    explainer, tmp_path, monkeypatch
):
    explainer.l2 = 0.5
    save(explainer, tmp_path / "saved", BACKBONE, **OPTIONS)
    assert len([*tmp_path.glob("saved/*.safetensors")]) == 1
    explainer.l2 = 0.25
    monkeypatch.setattr(json, "dumps", lambda *_: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        save(explainer, tmp_path / "saved", BACKBONE, **OPTIONS)
    assert load(tmp_path / "saved").l2 == 0.5


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"format": "orderless.folder", "version": 3}', "version 3.*Upgrade"),
        ('{"format": "orderless.folder", "version": 1.5}', r"version 1\.5,.*Upgrade"),
        ('{"format": "orderless.folder", "version": 1}', "damaged"),
        ('{"format": "orderless.folder", "version": "1"}', "damaged"),
        ('{"someone": "else"}', "not written by orderless"),
        ("{\n\n,", "damaged on line 3"),
    ],
)
def test_another_index_is_refused_and_kept(explainer, tmp_path, text, message):
    (index := tmp_path / "saved/model.json").write_text(text)
    with pytest.raises(ValueError, match=message):
        load(index.parent)
    with pytest.raises(ValueError, match=message):
        save(explainer, index.parent, BACKBONE, **OPTIONS)
    assert index.read_text() == text


def test_missing_parts_are_named(explainer, tmp_path):
    with pytest.raises(FileNotFoundError, match=r"has no model\.json"):
        load(tmp_path)
    shutil.rmtree(tmp_path / "saved/small_copies")
    with pytest.raises(FileNotFoundError, match="keep small_copies"):
        load(tmp_path / "saved")


def test_a_version_1_folder_still_opens():
    explainer = load(Path(__file__).with_name("saved_v1"))
    assert explainer.class_names == ["dark", "light"]
    e = explainer.explain(explainer.train_set[0][0])
    assert e.logits.tolist() == pytest.approx([1.6689, -1.6689], abs=1e-3)
    assert explainer.train_set.names[e.matches[0].index].startswith("dark/")


def test_a_forgotten_option_is_refused_and_permissions_stay(explainer, tmp_path):
    saved = tmp_path / "saved"
    with pytest.raises(ValueError, match="Nothing was written"):
        save(explainer, saved, BACKBONE, learn=False)
    for path in saved.glob("*.*"):
        path.chmod(0o600)
    (saved / ".model.json.4194305-1.partial").write_text("what a killed save left")
    save(explainer, saved, BACKBONE, **OPTIONS)
    assert [path.stat().st_mode & 0o777 for path in saved.glob("*.*")] == [0o600] * 2
    assert load(saved).l2 == explainer.l2


@pytest.mark.slow
def test_a_hub_backbone_loads_without_the_network(explainer, tmp_path):
    name = "hf-hub:timm/resnet18.a1_in1k"
    net = AlphaNet.from_timm(name, 2, pretrained=False, alpha=None)
    save(Explainer.fit(net, explainer.train_set, l2=1), tmp_path / "hub", name, alpha=None)
    offline = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HOME": str(tmp_path / "empty")}
    code = "import orderless.folder; orderless.folder.load('hub')"
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=offline, check=True)


def cut_short(path):
    path.write_bytes(path.read_bytes()[:150])


DAMAGE = {
    "cut copy": ("small_copies/*", cut_short),
    "other picture": ("small_copies/*", lambda path: Image.new("RGB", (48, 48)).save(path)),
    "other format": ("small_copies/*", lambda path: Image.open(path).copy().save(path, "bmp")),
    "cut weights": ("*.safetensors", cut_short),
    "cut index": ("model.json", cut_short),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_file_is_named(explainer, tmp_path, damage):
    pattern, spoil = DAMAGE[damage]
    path = next((tmp_path / "saved").glob(pattern))
    spoil(path)
    with pytest.raises(ValueError, match=re.escape(path.name)):
        load(tmp_path / "saved")


@pytest.mark.parametrize(
    "change",
    [
        {"explainer": "../weights.safetensors"},
        {"explainer": "..\\weights.safetensors"},
        {"photos": [{"copy": "/photo.png", "name": "a", "label": 0}]},
        {"photos": [{"copy": "a.png", "name": "a", "label": 2}]},
        {"photos": [3]},
        {"photos": []},
        {"size": "48"},
        {"white": 0},
        {"options": {"colour": 1}},
        {"backbone": "no such net"},
    ],
)
def test_an_impossible_field_is_blamed_on_the_index(explainer, tmp_path, change):
    index = tmp_path / "saved/model.json"
    index.write_text(json.dumps(json.loads(index.read_bytes()) | change))
    with pytest.raises(ValueError, match=r"model\.json"):
        load(index.parent)


def test_a_configuration_is_replaced_only_if_ours_and_named_if_damaged(explainer, tmp_path):
    (tmp_path / "net").mkdir()
    source = tmp_path / "net/config.json"
    source.write_text(json.dumps({"architecture": BACKBONE, "pretrained_cfg": {}}))
    backbone = f"local-dir:{source.parent}"
    config = tmp_path / "saved/backbone/config.json"
    config.parent.mkdir()
    config.write_text("another program's")
    with pytest.raises(FileExistsError, match=r"backbone/config\.json"):
        save(explainer, tmp_path / "saved", backbone, **OPTIONS)
    config.unlink()
    for _ in range(2):
        source.write_text(source.read_text() + " ")
        save(explainer, tmp_path / "saved", backbone, **OPTIONS)
    assert config.read_text() == source.read_text()
    config.write_text("{")
    with pytest.raises(ValueError, match=r"config\.json"):
        load(tmp_path / "saved")
