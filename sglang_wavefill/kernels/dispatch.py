"""Launches a kernel without Triton's search for its binary, while calls are laid out alike.

Outside a CUDA graph the host binds a step, and that search, with our own checks of the arguments,
is most of what a layer costs it. A model's layers differ only in their addresses.
"""

from collections.abc import Callable
from typing import Any

import triton
from torch import Tensor
from triton.compiler import CompiledKernel

Run = Callable[..., CompiledKernel]


def dispatch(kernel: triton.JITFunction, *arguments: Any, **options: Any) -> CompiledKernel:
    return kernel.run(*arguments, **options)


def layout_of(*tensors: Tensor | None) -> list[object]:
    """All that a check of these tensors, or Triton's choice of a binary, can depend on."""
    return [
        t if t is None else (t.dtype, t.shape, t.stride(), t.data_ptr() % 16, t.device)
        for t in tensors
    ]


class Dispatcher:
    """Its owner calls `expect` before each run of calls whose layouts and launch are the same."""

    def __init__(self) -> None:
        self.expected: object = None
        self._known: dict[object, tuple[CompiledKernel, Callable[..., None], list[Any]]] = {}

    def expect(self, layout: object) -> None:
        self.expected, self._known = layout, {}

    def run(self, kernel: triton.JITFunction, *arguments: Any, **options: Any) -> CompiledKernel:
        key = kernel.fn, *options.values()
        if key in self._known:
            binary, launch, constants = self._known[key]
            launch(*arguments, *constants)
        elif binary := kernel.run(*arguments, **options):  # The interpreter has none.
            constants = [options[name] for name in kernel.arg_names[len(arguments) :]]
            self._known[key] = binary, binary[(*options["grid"], 1, 1)[:3]], constants
        return binary
