"""Run a function on several threads at once.

After each parallel operation torch's OpenMP threads spin for some milliseconds, and threads of
our own would have to share cores with them. So we borrow torch's. Where they cannot be had, on
Windows and after a fork, a plain pool stands in. numba's `parallel=True` is no option: it either
kills forked DataLoader workers or aborts on concurrent calls.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait

_openmp_parallel = getattr(ctypes.CDLL(None), "GOMP_parallel", None) if os.name == "posix" else None
_Callback = ctypes.CFUNCTYPE(None, ctypes.c_void_p)
_pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="orderless")


def run_on_threads(work: Callable[[], None], threads: int) -> None:
    """Call `work` on up to `threads` threads, this one included. Any one call must suffice."""
    if threads == 1:
        return work()
    errors: list[BaseException] = []

    def guarded(_: object = None) -> None:
        try:
            work()
        except BaseException as error:  # nothing may unwind through OpenMP
            errors.append(error)

    if _openmp_parallel:
        _openmp_parallel(_Callback(guarded), None, threads, 0)
    else:
        helpers = [_pool.submit(guarded) for _ in range(threads - 1)]
        guarded()
        wait([helper for helper in helpers if not helper.cancel()])
    if errors:
        raise errors[0]


def _forget_threads() -> None:
    global _openmp_parallel, _pool
    _openmp_parallel = None
    _pool = ThreadPoolExecutor(os.cpu_count(), thread_name_prefix="orderless")


if os.name == "posix":
    os.register_at_fork(after_in_child=_forget_threads)
