"""A recipe's code: a digest of it, and sending it to another process."""

import ast
import copyreg
import dis
import hashlib
import importlib
import inspect
import io
import pickle
import textwrap
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from types import CodeType, FunctionType
from typing import Any

import cloudpickle
import torch

SHARED_RECIPES = ("lab.runs.two_step", "lab.data.augment")

# cloudpickle takes any attribute `.classes` for this submodule, which it cannot pickle.
_BY_NAME: Any = importlib.import_module, ("torch.classes",)
copyreg.pickle(type(torch.classes), lambda _: _BY_NAME)


class Remembered:
    """`functools.lru_cache` for a notebook's function. That one is pickled by name, which another
    process cannot look up. This one travels as code, and leaves its results behind."""

    def __init__(self, function: Callable[..., Any], most: int | None = None) -> None:
        self.__wrapped__, self.most, self._cached = function, most, lru_cache(most)(function)

    def __call__(self, *arguments: Any) -> Any:
        return self._cached(*arguments)

    def __reduce__(self) -> tuple[Any, ...]:
        return Remembered, (self.__wrapped__, self.most)


def check_portable(*things: Any) -> None:
    """Fail as a submitit worker would, which has none of the notebook's names."""

    class Elsewhere(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            if module == "__main__":
                raise pickle.PicklingError(
                    f"{name} is pickled by name; for a cache, use Remembered"
                )
            return super().find_class(module, name)

    Elsewhere(io.BytesIO(cloudpickle.dumps(things))).load()


def digest(*functions: Callable[..., Any]) -> str:
    """Of these functions, and of the notebook's functions, classes and constants that they reach.

    Comments, docstrings and layout do not count, and neither does the library.
    """
    modules = {"__main__", *SHARED_RECIPES, *(getattr(f, "__module__", "") for f in functions)}
    parts = [part for function in functions for part in _parts(function, modules, set())]
    return hashlib.sha256("\n".join(parts).encode()).hexdigest()[:16]


def _parts(value: Any, modules: set[str], seen: set[int]) -> Iterator[str]:
    if isinstance(value, bool | int | float | str | None):
        yield repr(value)
    elif id(value) not in seen:
        seen.add(id(value))
        if isinstance(value, FunctionType) and value.__module__ in modules:
            yield _source(value)
        for inner in _reached(value, modules):
            yield from _parts(inner, modules, seen)


def _reached(value: Any, modules: set[str]) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    if isinstance(value, tuple | list):
        return list(value)
    if isinstance(value, partial):
        return [value.func, *value.args, *value.keywords, *value.keywords.values()]
    if isinstance(value, property):
        return [value.fget]
    if hasattr(type(value), "__call__") and hasattr(value, "__wrapped__"):  # noqa: B004
        return [value.__wrapped__]
    if getattr(value, "__module__", None) not in modules:
        return []
    if isinstance(value, FunctionType):
        names = [name for name in _globals(value.__code__) if name in value.__globals__]
        closed = [cell.cell_contents for cell in value.__closure__ or ()]
        return [*(value.__globals__[name] for name in dict.fromkeys(names)), *closed]
    if isinstance(value, type):  # only the methods that someone wrote, not a dataclass's own
        methods = [
            each for each in vars(value).values() if isinstance(each, FunctionType | property)
        ]
        return [each for each in methods if isinstance(each, property) or _source(each)]
    return []


def _globals(code: CodeType) -> Iterator[str]:
    yield from (step.argval for step in dis.get_instructions(code) if step.opname == "LOAD_GLOBAL")
    for inner in code.co_consts:
        if isinstance(inner, CodeType):
            yield from _globals(inner)


def _source(function: FunctionType) -> str:
    if function.__code__.co_filename == "<string>" or hasattr(function, "__wrapped__"):
        return ""
    if function.__name__ == "<lambda>":  # its lines hold other code, and need not parse
        constants = [c for c in function.__code__.co_consts if not isinstance(c, CodeType | None)]
        return repr((function.__code__.co_names, constants))
    try:
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (OSError, SyntaxError):  # typed at a prompt
        return function.__code__.co_code.hex()
    for node in ast.walk(tree):
        if isinstance(node, ast.FunctionDef | ast.ClassDef) and ast.get_docstring(node):
            del node.body[0]
    return ast.unparse(tree)
