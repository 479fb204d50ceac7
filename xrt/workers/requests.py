"""A request is a call of a typed function in a worker, so the type checker sees both its arguments and its reply.

The coordinator must not import a module that imports a runtime. It names one like this instead:

    if TYPE_CHECKING:
        from xrt.formats.onnx import steps
    else:
        steps = Remote("xrt.formats.onnx.steps")
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

R = TypeVar("R")
if TYPE_CHECKING:
    from typing import ParamSpec

    P = ParamSpec("P")


class Remote:
    """Stands for a module, and its attributes for what the module holds."""

    def __init__(self, module: str, name: str = "") -> None:
        self.__module__, self.__qualname__, self.__name__ = module, name, name.rpartition(".")[2]

    def __getattr__(self, name: str) -> Remote:
        if name.startswith("_"):
            raise AttributeError(name)
        return Remote(self.__module__, f"{self.__qualname__}.{name}".lstrip("."))


@dataclass(frozen=True)
class Call(Generic[R]):
    module: str
    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make(self) -> R:
        function: Any = functools.reduce(getattr, self.name.split("."), importlib.import_module(self.module))
        return function(*self.args, **self.kwargs)


def call(function: Callable[P, R], /, *args: P.args, **kwargs: P.kwargs) -> Call[R]:
    return Call(function.__module__, function.__qualname__, args, kwargs)
