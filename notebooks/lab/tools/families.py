"""Explain one small model of every family in timm and torchvision: `make families`.

The weights are random, so this shows that a model is understood, and not that its reasons are good.
"""

import argparse
import re
import sys
import warnings
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import pandas as pd
import timm
import torch
import torchvision
from torch import Tensor, nn

from lab.paths import root
from orderless import Explainer
from orderless.files import replacing

CLASSES = 3
LARGEST = 331  # pixels; a model that is made for more gets 224
ENOUGH = 0.95  # of the families
FAINTEST = 0.01  # the share of the evidence that must have a location
# What the names of small models end in, or have between underscores. The smallest come first.
SIZES = [
    *("atto", "femto", "pico", "nano", "micro", "xxs", "xx_small", "xxsmall", "xs", "x_small"),
    *("mini", "tiny", "ti", "t", "t0", "b0", "m0", "s0", "a0", "n0", "f0", "e0", "x0_5", "050"),
    *("002", "400mf", "small", "s", "s1", "s12", "s18", "b1", "d1", "l1", "base", "b"),
]


class Family(NamedTuple):
    library: str
    name: str
    model: str
    side: int
    build: Callable[[], nn.Module]


def smallest(names: list[str]) -> str:
    """By name, since building them all would take longer than the sweep."""

    def size(name: str) -> tuple[int, int, str]:
        words = [k for k, word in enumerate(SIZES) if re.search(f"_{word}(_|$)", name)]
        depth = re.search(r"\d\d+", name)
        return min(words, default=len(SIZES)), int(depth[0]) if depth else 0, name

    return min(names, key=size)


def families() -> Iterator[Family]:
    for module in timm.list_modules():
        if names := timm.list_models(module=module):
            name = smallest(names)
            usual: Any = timm.get_pretrained_cfg(name)
            side = usual.input_size[1] if usual and usual.input_size[1] <= LARGEST else 224
            resized: Any = {"img_size": side} if usual and usual.fixed_input_size else {}
            build = partial(timm.create_model, name, num_classes=CLASSES, **resized)
            yield Family("timm", module, name, side, build)
    by_module = defaultdict(list)
    for name in torchvision.models.list_models(torchvision.models):
        by_module[torchvision.models.get_model_builder(name).__module__].append(name)
    for module, names in by_module.items():
        name = smallest(names)
        build = partial(torchvision.models.get_model, name, num_classes=CLASSES)
        yield Family(
            "torchvision",
            module.rpartition(".")[2],
            name,
            299 if "inception" in name else 224,
            build,
        )


def shaken(model: nn.Module, images: Tensor) -> nn.Module:
    """Many layers start at zero, and untrained batch norms let the signal die."""
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.numel() > 1 and parameter.std() < 1e-4:
                parameter.add_(0.1 * torch.randn_like(parameter))
        torch.optim.swa_utils.update_bn([images], model)
    return model.eval()


def tried(family: Family) -> dict[str, Any]:
    torch.manual_seed(0)
    model = family.build()
    images = torch.rand(CLASSES + 1, 3, family.side, family.side)
    images *= torch.rand(CLASSES + 1, 3, 1, 1)
    model = shaken(model, images)
    try:
        train_set = list(zip(images[:CLASSES], range(CLASSES), strict=True))
        e = Explainer.fit(model, train_set, l2=1e-2, progress=False).explain(images[-1])
        total = sum(reason.amount for reason in e.reasons) + e.rest + e.bias
    except Exception as error:
        is_refusal = "cannot be explained" in str(error)
        return {"outcome": f"refused: {error}" if is_refusal else f"failed: {error!r}"}

    with torch.no_grad():
        own = model(images[-1:])[0]
    located = float(e.evidence.abs().sum())
    share = located / (located + abs(e.unlocated) or 1)
    tolerance = 1e-3 * max(located, float(own.abs().max()))
    if (e.logits - own).abs().max() > tolerance or abs(total - e.score) > tolerance:
        outcome = "wrong"
    elif share < FAINTEST or len(e.evidence) == 1:
        outcome = "no locations"
    else:
        outcome = "explained"
    grids = " and ".join(f"{rows}×{columns}" for rows, columns in e.cells.grids)
    return {"outcome": outcome, "grid": grids, "evidence with a location": f"{share:.0%}"}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "names", nargs="*", help="families to try; default: all, and save the table"
    )
    chosen = parser.parse_args().names
    warnings.filterwarnings("ignore", "the model gets|The default weight initialization")
    rows = []
    for family in families():
        if not chosen or family.name in chosen:
            rows.append({"library": family.library, "family": family.name, "model": family.model})
            rows[-1] |= tried(family)
            print(*rows[-1].values(), sep="\t", flush=True)
    table = pd.DataFrame(rows)
    if not chosen:
        with replacing(root() / "docs/families.csv") as file:
            table.to_csv(file, index=False, lineterminator="\n")
    explained = table.outcome == "explained"
    print(f"{explained.sum()} of {len(table)} are explained, with timm {timm.__version__}.")
    sys.exit(int(explained.mean() < ENOUGH or (table.outcome == "wrong").any()))


if __name__ == "__main__":
    main()
