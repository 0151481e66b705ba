import ast
import importlib
import pickle
import re
import subprocess
import sys
from itertools import product
from pathlib import Path

import pytest
from PIL import Image
from torch import nn

import orderless
from orderless import memory

LIBRARY = Path(orderless.__file__).parent


def test_importing_loads_nothing_heavy_but_torch():
    heavy = {
        "numba",
        "triton",
        "timm",
        "torchvision",
        "matplotlib",
        "pandas",
        "jinja2",
        "usearch",
    }
    code = "import sys, torch; old = {*sys.modules}; import orderless; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "orderless.rank" in loaded.split()
    assert not heavy & set(loaded.split())


def test_a_pickled_model_finds_its_classes():
    """By the paths that earlier releases wrote."""
    for path in ("alpha.compact.CompactAlphaPool", "alpha.net.MeanPool"):
        module, _, name = path.rpartition(".")
        assert pickle.loads(f"corderless.{module}\n{name}\n.".encode()).__name__ == name


def test_notebooks_use_public_names_or_lab():
    notebooks = (LIBRARY.parents[1] / "notebooks").glob("*.py")
    nodes = [node for path in notebooks for node in ast.walk(ast.parse(path.read_text("utf-8")))]
    imports = [node for node in nodes if isinstance(node, ast.ImportFrom)]
    ours = [node for node in imports if re.match(r"orderless(?!\.lab)", node.module)]
    assert len(ours) > 15
    for node in ours:
        assert node.module.count(".") < 2 or node.module == "orderless.influence.explorer"
        public = {*importlib.import_module(node.module).__all__, "rank"}
        assert {each.name for each in node.names} <= public


def test_the_photos_notebook_needs_no_lab():
    source = (LIBRARY.parents[1] / "notebooks/13_your_images.py").read_text("utf-8")
    assert "import orderless" in source and not re.search(r"(from|import) lab\b", source)


@pytest.mark.parametrize(
    "page", ["alpha", "influence", "your-model", "shortcuts", "timm", "glossary", "rank"]
)
@pytest.mark.slow
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / f"docs/{page}.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    for place, number in product(["different_backgrounds/train", "background_swap"], range(18)):
        name = ["wolf", "husky"][number % 2]
        (folder := tmp_path / "dogs" / place / name).mkdir(parents=True, exist_ok=True)
        Image.effect_noise((40, 40), 10 + 80 * (number % 2)).save(folder / f"{name}_{number}.jpg")
    exec("\n".join(examples), {})


def test_param_groups_hold_each_parameter_once():
    pool = orderless.SortedPool2d(4, 2)
    net = nn.Sequential(nn.Conv2d(3, 4, 1), pool, pool)
    ordinary, logits = orderless.param_groups(net, lr=0.1, weight_decay=0.01)
    assert (len(ordinary["params"]), ordinary["weight_decay"]) == (2, 0.01)
    assert logits == {"params": [pool.logits], "lr": 0.1, "weight_decay": 0}


def test_a_containers_memory_limit_counts(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "own").write_text("0::/job/step\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    monkeypatch.setattr(memory, "OWN_CGROUP", tmp_path / "own")
    monkeypatch.setattr(memory, "CGROUPS", tmp_path)
    orderless.AlphaNet(nn.Identity(), 512, 20)
    (tmp_path / "job/memory.max").write_text("50000000\n")
    with pytest.raises(MemoryError, match=r"0\.0 GB of memory is free"):
        orderless.AlphaNet(nn.Identity(), 512, 20)
