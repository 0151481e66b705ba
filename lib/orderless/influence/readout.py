"""From a last layer's outputs to classes. It has an output for each class, or one for two."""

from torch import Tensor


def readout(outputs: int, like: Tensor) -> Tensor:
    """(classes, outputs): row c gives class c's score. A single output is class 1's lead."""
    if outputs == 1:
        return like.new_tensor([[-1], [1]])
    return like.new_ones(outputs).diag()


def class_logits(outputs: Tensor) -> Tensor:
    """(..., classes), whose softmax gives the probabilities and whose differences the leads."""
    matrix = readout(outputs.shape[-1], outputs)
    return outputs @ (matrix / matrix.square().sum(0)).T


def decided(outputs: Tensor) -> Tensor:
    """(...,): the class."""
    return class_logits(outputs).argmax(-1)


def contrast(target: int, versus: int | None, outputs: int, like: Tensor) -> Tensor:
    """(outputs,): the weights that give a class's score, or its lead over `versus`."""
    matrix = readout(outputs, like)
    if versus is None:
        return matrix[target]
    return (matrix[target] - matrix[versus]) / matrix.square().sum(0)
