"""Record the torch functions through which an image passes."""

from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

# They keep a vector's values, or pick the class token. The checks on the result catch any misuse.
RESHAPING = {
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "permute", "transpose"),
    *("movedim", "contiguous", "clone", "detach", "to", "float", "type_as", "getitem", "select"),
    *("dropout", "dropout1d", "dropout2d"),
}


@dataclass(eq=False)
class Call:
    name: str  # without underscores at its ends, so that `a + b` and `a.add_(b)` are both "add"
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    output: Tensor
    first_row: Tensor  # a copy, since a later step may work in place
    sources: dict[int, "Call"]  # by the id of each argument that depends on the image
    layer: str

    def argument(self, position: int, name: str, default: Any = None) -> Any:
        return self.args[position] if position < len(self.args) else self.kwargs.get(name, default)

    @property
    def input(self) -> "Call | None":
        return self.sources.get(id(self.argument(0, "input")))

    def before_reshaping(self) -> "Call":
        return self.input.before_reshaping() if self.name in RESHAPING and self.input else self


class Trace(TorchFunctionMode):
    """One forward pass. `result` made the logits, and `outputs` holds each module's, by name."""

    def __init__(self, model: nn.Module, images: Tensor) -> None:
        super().__init__()
        self.outputs: dict[str, Any] = {}
        self.convolutions: list[Call] = []
        self._running = ["the model's forward"]
        self._made = {id(images): Call("input", (), {}, images, images, {}, "the image")}
        with ExitStack() as hooks, self:
            for name, module in [*model.named_modules()][1:]:
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            logits = logits_of(model(images))
        if id(logits) not in self._made:
            raise ValueError("the model's output does not come from its input by torch functions")
        self.result = self._made[id(logits)]

    def _enter(self, name: str, module: nn.Module, _: Any) -> None:
        self._running.append(f"{name} ({type(module).__name__})")

    def _leave(self, name: str, module: nn.Module, _: Any, output: Any) -> None:
        self._running.pop()
        self.outputs[name] = output

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = [id(each) for value in (*args, *kwargs.values()) for each in _tensors(value)]
        sources = {key: self._made[key] for key in given if key in self._made}
        result, name = func(*args, **kwargs), getattr(func, "__name__", "").strip("_")
        for output in _tensors(result) if sources else ():
            row = output[(0,) * (output.dim() - 1)].clone() if output.numel() else output
            call = Call(name, args, kwargs, output, row, sources, self._running[-1])
            self._made[id(output)] = call
            if name == "conv2d":
                self.convolutions.append(call)
        return result


def logits_of(output: Any) -> Tensor:
    """Hugging Face's models wrap them."""
    logits = output.get("logits") if isinstance(output, dict) else getattr(output, "logits", output)
    if not isinstance(logits, Tensor):
        raise ValueError(
            f"the model must return a tensor of logits, not a {type(output).__name__}. "
            "Wrap it in a module that does."
        )
    return logits


def _tensors(value: Any) -> list[Tensor]:
    values = value if isinstance(value, tuple | list) else [value]
    return [each for each in values if isinstance(each, Tensor)]
