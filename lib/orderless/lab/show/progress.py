"""Progress bars that show in JupyterLab and under papermill, and are easy to strip afterwards."""

import re
from typing import Any

from orderless.bars import bar

# tqdm starts each redraw with a carriage return, and ends with one after wiping its line.
PROGRESS_LINE = re.compile(r"\r[^\r\n]*(?=\r)|\r[^\r\n]*\]\s*\n|\r|\x1b\[A")


def progress(iterable: Any = None, *, description: str, **options: Any) -> Any:
    """A text bar: papermill can forward text, but not a widget."""
    return bar(iterable, description, mininterval=1, miniters=0, **options)
