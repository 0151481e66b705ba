import re
import subprocess
import sys
from pathlib import Path

from torch import nn

import orderless


def test_importing_loads_nothing_heavy_but_torch():
    heavy = {"numba", "triton", "timm", "torchvision", "matplotlib", "pandas", "orderless.lab"}
    code = "import sys, torch; old = {*sys.modules}; import orderless; print(*{*sys.modules} - old)"
    loaded = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
    assert "orderless.rank" in loaded.split()
    assert not heavy & set(loaded.split())


def test_the_readmes_examples_run(tmp_path, monkeypatch):
    readme = (Path(__file__).parents[1] / "README.md").read_text("utf-8")
    examples = re.findall(r"```python\n(.*?)```", readme, re.DOTALL)
    assert examples
    monkeypatch.chdir(tmp_path)
    exec("\n".join(examples), {})


def test_param_groups_hold_each_parameter_once():
    pool = orderless.SortedPool2d(4, 2)
    net = nn.Sequential(nn.Conv2d(3, 4, 1), pool, pool)
    ordinary, logits = orderless.param_groups(net, lr=0.1, weight_decay=0.01)
    assert (len(ordinary["params"]), ordinary["weight_decay"]) == (2, 0.01)
    assert logits == {"params": [pool.logits], "lr": 0.1, "weight_decay": 0}
