"""Redraw the curves and tables from the committed results: `make figures`.

It runs each notebook without its cells that are tagged "photos", which need a data set.
"""

import io
import linecache
import os
from contextlib import redirect_stdout
from pathlib import Path

import jupytext

from lab.paths import root
from lab.runs.sweep import STORED_ONLY

PHOTOS_THROUGHOUT = ("00_tour", "13_your_images", "16_your_model")  # they store no results


def redraw(source: Path, photos: bool = False) -> None:
    names = {"__name__": "__main__"}
    for number, cell in enumerate(jupytext.read(source).cells):
        is_skipped = "photos" in cell.metadata.get("tags", []) and not photos
        if cell.cell_type == "code" and not is_skipped:
            place = f"{source.name}, cell {number}"
            # For tracebacks, and for the digest of a recipe's code.
            linecache.cache[place] = len(cell.source), None, cell.source.splitlines(True), place
            with redirect_stdout(io.StringIO()):
                exec(compile(cell.source, place, "exec"), names)
        if "parameters" in cell.metadata.get("tags", []):
            names["profile"] = "standard"


def written() -> dict[str, int]:
    return {path.name: path.stat().st_mtime_ns for path in sorted(root().glob("figures/*.*"))}


def main() -> None:
    os.environ |= {STORED_ONLY: "1", "MPLBACKEND": "agg"}
    before = written()
    for source in sorted(root().glob("notebooks/[0-9]*.py")):
        if source.stem not in PHOTOS_THROUGHOUT:
            print(f"== {source.stem}", flush=True)
            redraw(source)
    left = [name for name, time in written().items() if before.get(name) == time]
    print(f"Redrew {len(written()) - len(left)} files in figures/. These need a data set, and")
    print("`make run PROFILE=standard` draws them:", *left, sep="\n  ")


if __name__ == "__main__":
    main()
