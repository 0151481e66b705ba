"""Show text, tables and figures, in a notebook or a plain script, and save them."""

import io
import sys
import textwrap
from collections.abc import Callable
from typing import Any

import matplotlib.pyplot as plt
import pandas as pd
from matplotlib.figure import Figure

from lab.runs.study import Study
from lab.runs.sweep import paper_runs
from orderless.files import replacing

FOOTER_CHARACTERS_PER_INCH = 14


def say(markdown: str) -> None:
    """Show prose that is computed from results."""
    _display({"text/markdown": markdown, "text/plain": markdown})


def show_table(study: Study, table: pd.DataFrame, name: str | None = None) -> None:
    """Show a table and, if it has a name, save it beside the figures."""
    if name:
        save_table(study, table, name)
    page = table.to_html(border=0, classes=["tex2jax_ignore", "mathjax_ignore"])  # `$` stays `$`
    _display({"text/html": page, "text/plain": table.to_string()})


def show_paper_runs(
    study: Study, sweeps: str, table: Callable[[pd.DataFrame], pd.DataFrame]
) -> None:
    """A table of what the `paper` profile has stored for these sweeps, if anyone has run it."""
    runs = pd.concat([paper_runs(study, name) for name in sweeps.split()])
    if len(runs) and study.profile != "quick":
        say(f"In the `paper` profile, on {' and '.join(runs.device.unique())}:")
        show_table(study, table(runs))


def save_table(study: Study, table: pd.DataFrame, name: str) -> None:
    with replacing(study.figures / f"{name}.csv") as file:
        table.to_csv(file, lineterminator="\n")


def show_figure(study: Study, figure: Figure, name: str, footer: str, photo: bool = False) -> None:
    """Add a footer that names the data and the profile, then save, show and close the figure.

    One that shows a `photo` is saved as a JPEG, which is far smaller.
    """
    width = int(figure.get_figwidth() * FOOTER_CHARACTERS_PER_INCH)
    text = textwrap.fill(f"{footer} Run with {study.describe()}.", width)
    figure.supxlabel(text, x=0.01, ha="left", fontsize=8.5, color="0.3", parse_math=False)
    kind, file_name = ("jpeg", f"{name}.jpg") if photo else ("png", f"{name}.png")
    quality = {"quality": 88, "subsampling": 0} if photo else None  # keeps thin lines sharp
    with replacing(study.figures / file_name) as file:
        figure.savefig(file, format=kind, dpi=110 if photo else 130, pil_kwargs=quality)
    inline = io.BytesIO()
    figure.savefig(inline, format=kind, dpi=100)
    plt.close(figure)
    _display({f"image/{kind}": inline.getvalue(), "text/plain": f"{file_name}, {study.describe()}"})


def _display(bundle: dict[str, Any]) -> None:
    if "ipykernel" in sys.modules:
        from IPython.display import display

        display(bundle, raw=True)
    else:
        print(bundle["text/plain"])
