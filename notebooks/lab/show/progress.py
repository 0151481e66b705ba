"""Progress bars that show in JupyterLab and under papermill, and are easy to strip afterwards."""

import re
import sys
from typing import Any

from tqdm import tqdm

# tqdm starts each redraw with a carriage return, and ends with one after wiping its line.
PROGRESS_LINE = re.compile(r"\r[^\r\n]*(?=\r)|\r[^\r\n]*\]\s*\n|\r|\x1b\[A")


def progress(iterable: Any = None, *, description: str, **options: Any) -> Any:
    """A text bar: papermill can forward text, but not a widget."""
    # Jupyter paints stderr red, even once a bar has wiped itself.
    return tqdm(
        iterable, description, leave=False, file=sys.stdout, mininterval=1, miniters=0, **options
    )
