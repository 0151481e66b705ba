"""Kinds of ATen operator, by what they do with their entries."""

import torch

from orderless.influence.classifier.tape import Step, leaves, varies

MOVES = {  # beside the views
    *("_unsafe_view", "cat", "stack", "roll", "flip", "repeat", "constant_pad_nd", "im2col"),
    *("index", "index_select", "gather", "pixel_shuffle", "pixel_unshuffle", "channel_shuffle"),
    *("unsafe_split", "squeeze", "unsqueeze", "transpose", "t"),
}
ELEMENTWISE = {  # beside those that torch tags as pointwise
    *("clone", "_to_copy", "copy", "gelu", "silu", "hardswish", "hardsigmoid", "hardtanh", "mish"),
    *("relu", "leaky_relu", "elu", "celu", "softplus", "_prelu_kernel", "log_sigmoid_forward"),
}
SOFTMAXES = {"_softmax", "_safe_softmax", "_log_softmax"}
BATCH_NORMS = {"native_batch_norm", "cudnn_batch_norm", "miopen_batch_norm"}
NORMS = {"native_layer_norm", "native_group_norm", "_fused_rms_norm", *BATCH_NORMS}
WINDOWS = {"convolution", "max_pool2d_with_indices", "max_pool2d", "avg_pool2d", "rank_pool"}
WINDOWS |= {"upsample_nearest2d", "upsample_bilinear2d", "upsample_bicubic2d"}
WINDOWS |= {"_upsample_bilinear2d_aa", "_upsample_bicubic2d_aa"}
# The positions of the two factors among the arguments.
MATRIX_PRODUCTS = {"mm": (0, 1), "bmm": (0, 1), "addmm": (1, 2), "baddbmm": (1, 2)}


def moves(step: Step) -> bool:
    """Whether it only rearranges entries, in the same way for every image."""
    if step.name == "as_strided":  # which depends on how they lie in memory
        return False
    by_image = any(isinstance(each, Step) and not varies(each) for each in leaves(step.args))
    return (step.operator.func.is_view or step.name in MOVES) and not by_image


def is_elementwise(step: Step) -> bool:
    return step.name in ELEMENTWISE or torch.Tag.pointwise in step.operator.func.tags
