"""Large float32 matrix products at the processor's full speed.

On a CPU, torch's `@` calls MKL, which leaves half the speed of an AMD processor with AVX-512
unused. oneDNN, which torch's convolutions call, does not. Both work in full float32.
"""

import torch
from torch import Tensor

__all__ = ["product"]

LARGE = 2**24  # multiply-adds; a smaller product does not repay oneDNN's set-up
ON_X86 = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` for two matrices, or two stacks of them, where no gradient is needed."""
    work = a.shape[-2] * a.shape[-1] * b.shape[-1]
    if not (ON_X86 and a.is_cpu and a.dtype == torch.float32 and work >= LARGE and len(a)):
        return a @ b
    if a.dim() == 3:
        each = [*map(product, a, b)]
        return each[0][None] if len(a) == 1 else torch.stack(each)
    # It has a fast path for dense operands only.
    dense = b if b.is_contiguous() else b.T.contiguous().T
    return torch.ops.mkldnn._linear_pointwise(a, dense.T, None, "none", [], "")
