"""Whether Triton can launch here. It builds its launcher from C when it first runs."""

import os
import shutil
import sysconfig
import warnings
from functools import cache
from pathlib import Path


@cache  # so it warns once
def triton_can_launch() -> bool:
    compilers = [os.environ["CC"]] if os.environ.get("CC") else ["gcc", "clang"]
    scheme = sysconfig.get_default_scheme().replace("posix_local", "posix_prefix")  # as Triton does
    needs = {
        f"a C compiler ({' or '.join(compilers)})": any(map(shutil.which, compilers)),
        "Python's headers": Path(sysconfig.get_path("include", scheme), "Python.h").exists(),
    }
    if missing := [name for name, found in needs.items() if not found]:
        warnings.warn(
            f"Triton needs {' and '.join(missing)}, so rank pooling on the GPU uses its slower "
            "reference. On Debian or Ubuntu: apt install gcc python3-dev",
            stacklevel=2,
        )
    return not missing
