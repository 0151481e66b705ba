import re
import subprocess
import sys
from pathlib import Path

import pytest
from torch import nn

import orderless
from orderless import memory


def test_importing_loads_nothing_heavy_but_torch():
    heavy = {"numba", "triton", "timm", "torchvision", "matplotlib", "pandas", "orderless.lab"}
    code = "import sys, torch; old = {*sys.modules}; import orderless; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "orderless.rank" in loaded.split()
    assert not heavy & set(loaded.split())


@pytest.mark.parametrize(
    ("package", "below"),
    [("rank", ""), ("alpha", ""), ("influence", "alpha"), ("folder", "alpha influence")],
)
def test_imports_run_one_way(package, below):
    folder = Path(orderless.__file__).parent / package
    source = "".join(path.read_text("utf-8") for path in folder.glob("*.py"))
    named = re.findall(r"(?:from|import) orderless\.(rank|alpha|influence|folder|lab)", source)
    assert {*named} == {package, *below.split()}


@pytest.mark.parametrize("page", ["docs/alpha.md", "docs/influence.md"])
def test_the_manuals_examples_run(page, tmp_path, monkeypatch):
    text = (Path(__file__).parents[1] / page).read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", text, re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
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
