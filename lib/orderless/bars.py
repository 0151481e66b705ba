"""Progress bars that leave nothing behind."""

import sys
from typing import Any


def bar(iterable: Any = None, description: str = "", shown: Any = True, **options: Any) -> Any:
    from tqdm import tqdm

    # Jupyter paints stderr red, even once a bar has wiped itself.
    file = sys.stdout if type(sys.stderr).__module__.startswith("ipykernel") else sys.stderr
    return tqdm(iterable, description, leave=False, disable=not shown, file=file, **options)
