"""Record the operators through which an image passes.

They are ATen's, beneath PyTorch's many spellings: `nn.Linear`, `@` and `einsum` all arrive as
matrix products, and attention as its parts.
"""

from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.weak import WeakIdKeyDictionary

DROPPED = torch.empty(0, device="meta")


@dataclass(frozen=True)
class Operator:
    """One result of an ATen operator, as a function that leaves its arguments alone."""

    func: Any
    kwargs: dict[str, Any] = field(default_factory=dict)
    part: int | None = None  # if it has several results

    @cached_property
    def name(self) -> str:
        """The same for `add` and `add_`."""
        return self.func.overloadpacket.__name__.removesuffix("_")

    def __call__(self, first: Any, *others: Any) -> Tensor:
        if self.name in ("view", "_unsafe_view"):  # the strides may differ from the recorded ones
            return first.reshape(*others)
        if self.name == "detach":
            return first
        if _works_in_place(self.func):
            first = first.clone()
        result = self.func(first, *others, **self.kwargs)
        return result if self.part is None else result[self.part]


@dataclass(frozen=True)
class _WritingThroughAView(Operator):
    def __call__(self, base: Any, *others: Any) -> Tensor:
        written, base_strides, view = others
        positions = torch.empty_strided(base.shape, base_strides, dtype=torch.int64)
        positions.copy_(torch.arange(base.numel()).view(base.shape))
        return base.put(positions.as_strided(*view).to(base.device), written)


class Site(NamedTuple):
    """Where a step is taken, in terms that hold for images of other sizes."""

    layer: str
    name: str
    occurrence: int


@dataclass(eq=False)
class Step:
    """A tensor that depends on the image. Among `args`, other such tensors are steps too."""

    number: int
    name: str
    operator: Operator
    args: Sequence[Any]
    value: Tensor
    continuous: bool  # unlike a mask or an index
    site: Site

    @property
    def sources(self) -> list["Step"]:
        return [each for each in leaves(self.args) if varies(each)]

    def __str__(self) -> str:
        return f"{self.name.strip('_')} in {self.site.layer}"


def varies(argument: Any) -> bool:
    """Whether a gradient can pass through it to the image."""
    return isinstance(argument, Step) and argument.continuous


def recorded(argument: Any) -> Any:
    return argument.value if isinstance(argument, Step) else argument


def leaves(args: Sequence[Any]) -> list[Any]:
    """Arguments, with lists such as `cat`'s opened."""
    return [each for arg in args for each in (arg if isinstance(arg, list | tuple) else [arg])]


def mapped(function: Callable[[Any], Any], argument: Any) -> Any:
    """`function` of an argument, or of each entry of a list."""
    if isinstance(argument, list | tuple):
        return [mapped(function, each) for each in argument]
    return function(argument)


class _Stop(BaseException):
    """No model's own `except Exception` catches it."""


class Tape(TorchDispatchMode):
    """One forward pass, perhaps only `until` a step. With `keep`, older steps lose their values.

    Unless it is `named`, which takes longer, its sites do not tell the modules apart.
    """

    def __init__(
        self,
        model: nn.Module,
        images: Tensor,
        *,
        named: bool,
        keep: int | None = None,
        until: Site | None = None,
    ) -> None:
        super().__init__()
        self.keep, self.until = keep, until
        self.reached: Step | None = None
        self.batch = len(images)
        self.steps: list[Step] = []
        self.returned_at: dict[str, int] = {}  # the latest step as each module returned
        # Not by tensor, since a subclass or `.data` makes a new one without any operator.
        self._by_storage = WeakIdKeyDictionary()
        self._taken: Counter[tuple[str, str]] = Counter()
        self._running = ["the model's forward"]
        pixels = images.clone()  # a model may normalise them in place
        self._note(pixels, Operator(torch.ops.aten.lift_fresh.default), [])
        with suppress(_Stop), ExitStack() as hooks, _AboveAutograd(self), self:
            for name, module in [*model.named_modules()][1:] if named else ():
                hooks.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
                hooks.enter_context(module.register_forward_hook(partial(self._leave, name)))
            self.output = model(pixels)

    def step_of(self, value: Any) -> Step | None:
        if not isinstance(value, Tensor) or value.layout != torch.strided:
            return None
        views = self._by_storage.get(value.untyped_storage())
        return views.get(_layout(value)) if views else None

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        given = mapped(lambda each: self.step_of(each) or each, args)
        if _reads_only_the_shape(func) or not any(isinstance(each, Step) for each in leaves(given)):
            return func(*args, **kwargs)
        if torch.is_inference_mode_enabled():  # which hands on composite operators whole
            with self:
                if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
                    return result
        base = None
        if _works_in_place(func):
            given[0] = self._before_the_change(args[0])
            if args[0]._base is not None and torch.Tag.inplace_view not in func.tags:
                base = self._before_the_change(args[0]._base)

        result = func(*args, **kwargs)
        if isinstance(result, Tensor):
            self._note(result, Operator(func, kwargs), given)
        elif isinstance(result, list | tuple):
            for part, each in enumerate(result):
                if isinstance(each, Tensor) and each.numel():
                    self._note(each, Operator(func, kwargs, part), given)
        if base is not None:  # as in `x[:, 0] = …`
            view = [args[0].shape, args[0].stride(), args[0].storage_offset()]
            writing = _WritingThroughAView(torch.ops.aten.put.default)
            self._note(args[0]._base, writing, [base, self.steps[-1], args[0]._base.stride(), view])
        return result

    def _before_the_change(self, tensor: Tensor) -> Step | Tensor:
        step = self.step_of(tensor)
        if step is None:
            return tensor.clone()
        step.value = tensor.clone()
        return step

    def _note(self, value: Tensor, operator: Operator, args: Sequence[Any]) -> None:
        continuous = value.is_floating_point() or value.is_complex()
        number, kind = len(self.steps), (self._running[-1], operator.name)
        self._taken[kind] += 1
        site = Site(*kind, self._taken[kind])
        step = Step(number, operator.name, operator, args, value, continuous, site)
        self.steps.append(step)
        if site == self.until:
            self.reached = step
        self._by_storage.setdefault(value.untyped_storage(), {})[_layout(value)] = step
        if self.keep is not None and number >= self.keep:
            self.steps[number - self.keep].value = DROPPED

    def _enter(self, name: str, module: nn.Module, _: Any) -> None:
        self._running.append(f"{name} ({type(module).__name__})")

    def _leave(self, name: str, module: nn.Module, *_: Any) -> None:
        self._running.pop()
        self.returned_at[name] = len(self.steps) - 1


class _AboveAutograd(TorchFunctionMode):
    """Stops a tape, and keeps a bare `squeeze()` from dropping a batch of one.

    Any such mode also keeps torch's transformers off their fused path, which hides their steps.
    """

    def __init__(self, tape: Tape) -> None:
        super().__init__()
        self.tape = tape

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.tape.reached:  # here, and not at the step itself, autograd has finished with it
            raise _Stop
        bare = func in (torch.squeeze, Tensor.squeeze) and len(args) == 1 and not kwargs
        if bare and self.tape.step_of(args[0]):
            return func(args[0], tuple(range(1, args[0].dim())))
        return func(*args, **(kwargs or {}))


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _works_in_place(func: Any) -> bool:
    return func.overloadpacket.__name__.endswith("_")


def _reads_only_the_shape(func: Any) -> bool:
    name = func.overloadpacket.__name__
    return name.startswith("new_") or name.endswith("_like")
