"""Caches launchers, so that a model's later layers skip the host work of its first.

Those layers differ only in their addresses. Outside a CUDA graph a step is bound by the host, and
most of a layer's cost there would be our checks of the arguments and Triton's search for a binary.
"""

from collections.abc import Callable, Sequence
from functools import cache, partial
from typing import Any, Protocol, TypeVar

import torch
import triton
from torch import Tensor
from triton.compiler import CompiledKernel

Bound = TypeVar("Bound")


class Launcher:
    """A kernel with its launch grid and constants, which reuses the binary of its first call.

    The arguments of every call must have the same layout.
    """

    def __init__(self, kernel: triton.JITFunction, **options: Any) -> None:
        self._kernel, self._options = kernel, options
        self._grid = (*options["grid"], 1, 1)[:3]
        self._binary: CompiledKernel | None = None

    def __call__(self, *arguments: Any) -> CompiledKernel:
        binary = self._binary
        if binary is None:
            return self._dispatch(arguments)
        # As Inductor launches: without Triton's profiler hooks, which slow every launch.
        binary.run(
            *self._grid, self._stream(), binary.function, binary.packed_metadata, None, None, None,
            *arguments, *self._constants,
        )  # fmt: skip
        return binary

    def _dispatch(self, arguments: tuple[Any, ...]) -> CompiledKernel:
        self._binary = self._kernel.run(*arguments, **self._options)
        if self._binary is not None:  # The interpreter has none.
            driver = triton.runtime.driver.active
            self._stream = partial(driver.get_current_stream, driver.get_current_device())
            self._constants = [self._options[n] for n in self._kernel.arg_names[len(arguments) :]]
        return self._binary


def launch_side_by_side(
    launchers: Sequence[Launcher], arguments: tuple[Any, ...], out: Tensor
) -> list[CompiledKernel]:
    """Launch one kernel, or two that are independent. A CUDA graph gets a branch for each.

    Every dependent launch in a chain takes about 1 µs, even if it has no work. A branch takes less.
    """
    if len(launchers) == 1 or not (out.is_cuda and torch.cuda.is_current_stream_capturing()):
        return [launch(*arguments) for launch in launchers]
    main = torch.cuda.current_stream()
    side = _stream_beside(main)
    side.wait_stream(main)
    first = launchers[0](*arguments)
    with torch.cuda.stream(side):
        # This empty launch lets an idle first kernel leave the SMs. Started beside it, the tall
        # kernel takes several µs longer.
        torch.cuda._sleep(0)
        second = launchers[1](*arguments)
    main.wait_stream(side)
    return [first, second]


@cache
def _stream_beside(main: torch.cuda.Stream) -> torch.cuda.Stream:
    return torch.cuda.Stream(main.device)


class Binder(Protocol):
    """A callable that returns `bind(*arguments)`: a launch's launchers and views of scratch."""

    def __call__(self, bind: Callable[..., Bound], *arguments: Any) -> Bound: ...


def bind_uncached(bind: Callable[..., Bound], *arguments: Any) -> Bound:
    """Call `bind` every time. This is the `Binder` for callers that keep no state."""
    return bind(*arguments)


class CachingBinder:
    """A `Binder` that reuses its result until its owner announces another layout."""

    def __init__(self) -> None:
        self.layout: object = None
        self._bound: Any = None

    def expect(self, layout: object) -> "CachingBinder":
        """Announce the next call's layout, and drop the cached result if it has changed."""
        if layout != self.layout:
            self.layout, self._bound = layout, None
        return self

    def __call__(self, bind: Callable[..., Bound], *arguments: Any) -> Any:
        self._bound = self._bound or bind(*arguments)
        return self._bound


def layout_of(*tensors: object) -> list[object]:
    """Return all that a check of these arguments, or Triton's choice of a binary, can depend on."""
    return [
        None if t is None
        else (t.dtype, t.shape, t.stride(), t.data_ptr() % 16, t.device) if isinstance(t, Tensor)
        else type(t)
        for t in tensors
    ]  # fmt: skip
