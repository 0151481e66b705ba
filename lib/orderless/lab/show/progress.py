"""Progress bars that show in JupyterLab and under papermill, and are easy to strip afterwards."""

import re
from typing import Any

from tqdm import tqdm

# tqdm starts each redraw with a carriage return.
PROGRESS_LINE = re.compile(r"\r[^\r\n]*\n?")


def progress(iterable: Any = None, *, description: str, **options: Any) -> tqdm:
    """A text bar: papermill can forward text, but not a widget."""
    return tqdm(iterable, desc=description, leave=False, mininterval=1, miniters=0, **options)
