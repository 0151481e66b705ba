"""A plain copy of a caller's model, however it was wrapped, compiled, hooked or pruned."""

import copy
import inspect
from collections.abc import Container
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.utils import prune
from torch.overrides import TorchFunctionMode

M = TypeVar("M", bound=nn.Module)


def plain_copy(model: nn.Module) -> nn.Module:
    """In evaluation mode and at least float32, since influences cancel too much for less.

    Forward hooks stay, since they may change the result, and are shared with the original.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(
            f"expected a torch.nn.Module that takes images, not a {type(model).__name__}. For a "
            'linear probe, see "A scikit-learn probe" in docs/your-model.md.'
        )
    if any(isinstance(each, torch.jit.ScriptModule) for each in model.modules()):
        raise TypeError(
            "expected a torch.nn.Module without TorchScript in it. Build the model in Python, and "
            "load its weights into it."
        )
    modules = [*model.modules()]
    _refuse_closures(modules)
    memo: dict[int, Any] = {}
    for module in modules:
        for hooks in (value for name, value in vars(module).items() if name.endswith("_hooks")):
            for hook in hooks.values() if isinstance(hooks, dict) else ():
                if not any(getattr(hook, "__self__", None) is each for each in modules):
                    memo[id(hook)] = hook
    with _Detaching():
        for module in reversed(modules):  # the innermost first
            if (inner := _inside(module)) is not None:
                memo[id(module)] = _with_hooks_of(module, copy.deepcopy(inner, memo))
        copied = copy.deepcopy(model, memo)
    for module in copied.modules():
        module._backward_hooks.clear()
        module._backward_pre_hooks.clear()
        if hasattr(vars(module).get("forward"), "_torchdynamo_orig_callable"):
            del module.forward  # compiled, and still bound to the original
        for hook in [*module._forward_pre_hooks.values()]:
            if isinstance(hook, prune.BasePruningMethod):
                prune.remove(module, hook._tensor_name)
    double = any(each.dtype == torch.float64 for each in copied.parameters())
    return copied.eval().to(torch.float64 if double else torch.float32)


def plain_weights(saved: dict[str, Tensor], wanted: Container[str]) -> dict[str, Tensor]:
    """A `state_dict` that may come from a wrapped or pruned model, under the `wanted` names."""
    plain = {}
    for name, tensor in saved.items():
        if name.endswith("_mask") and f"{name[:-5]}_orig" in saved:
            continue
        if name.endswith("_orig") and f"{name[:-5]}_mask" in saved:
            name, tensor = name[:-5], tensor * saved[f"{name[:-5]}_mask"]
        bare = ".".join(part for part in name.split(".") if part not in ("_orig_mod", "module"))
        plain[name if name in wanted else bare] = tensor
    return plain


def _refuse_closures(modules: list[nn.Module]) -> None:
    """A copy of such a `forward` would still run the caller's own layers, in their own mode."""
    for module in modules:
        forward = vars(module).get("forward")
        if inspect.isfunction(forward) and not hasattr(forward, "_torchdynamo_orig_callable"):
            names = inspect.getclosurevars(forward)
            reached = [*names.nonlocals.values(), *names.globals.values()]
            if any(value is each for value in reached for each in modules):
                raise ValueError(
                    f"the forward of {type(module).__name__} was replaced by a function that names "
                    "the model, so the model cannot be copied. Write it as a method of a module."
                )


def _inside(module: nn.Module) -> nn.Module | None:
    if isinstance(module, nn.DataParallel | nn.parallel.DistributedDataParallel):
        return module.module
    return module._modules.get("_orig_mod")


def _with_hooks_of(wrapper: nn.Module, inner: M) -> M:
    for hook in wrapper._forward_pre_hooks.values():
        inner.register_forward_pre_hook(hook, prepend=True)
    for hook in wrapper._forward_hooks.values():
        inner.register_forward_hook(hook)
    return inner


class _Detaching(TorchFunctionMode):
    """Pruning and hooks leave computed tensors on a module, which `deepcopy` would refuse."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return func(*args, **(kwargs or {}))
