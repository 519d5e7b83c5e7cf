"""How the public calls meet `torch.compile` and type checkers."""

from collections.abc import Callable
from functools import wraps
from typing import Any, Concatenate, Literal, ParamSpec, Protocol, cast, overload

import torch
from torch import Tensor

P = ParamSpec("P")
Result = Tensor | tuple[Tensor, Tensor]


def custom_op(
    name: str, *, mutates: tuple[str, ...]
) -> Callable[[Callable[P, None]], Callable[P, None]]:
    """Register a function that fills tensors as `torch.ops.sglang_wavefill.<name>`.

    Only compiled code goes through the operator. Eager code skips its dispatch, which would cost
    the host more than a launch, and its schema, which would not name a bad argument.
    """

    def register(function: Callable[P, None]) -> Callable[P, None]:
        operator = torch.library.custom_op(
            f"sglang_wavefill::{name}", function, mutates_args=mutates
        )

        @wraps(function)
        def call(*arguments: P.args, **options: P.kwargs) -> None:
            (operator if torch.compiler.is_compiling() else function)(*arguments, **options)

        return call

    return register


class Attention(Protocol[P]):
    """A call that returns `out`, or `(out, lse)` under `return_lse=True`."""

    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *arguments: Any, return_lse: Literal[True], **options: Any
    ) -> tuple[Tensor, Tensor]: ...
    @overload
    def __call__(self, *arguments: Any, return_lse: Literal[False], **options: Any) -> Tensor: ...
    @overload
    def __call__(  # type: ignore[overload-overlap]
        self, *arguments: Any, return_lse: bool, **options: Any
    ) -> Result: ...
    @overload
    def __call__(self, *arguments: P.args, **options: P.kwargs) -> Tensor: ...


def attention_function(function: Callable[P, Result]) -> Attention[P]:
    """Tell type checkers that `return_lse` decides what the function returns."""
    return cast(Attention[P], function)


def attention_method(method: Callable[Concatenate[Any, P], Result]) -> Attention[P]:
    """Tell type checkers that `return_lse` decides what the method returns."""
    return cast(Attention[P], method)


def allocate_results(
    q: Tensor, shape: tuple[int, int, int], out: Tensor | None, lse: Tensor | None, return_lse: bool
) -> tuple[Tensor, Tensor | None]:
    """Return the output of this `[rows, heads, dim]`, and the log-sum-exp if it is wanted."""
    if out is None:
        out = q.new_empty(shape)
    if lse is None and return_lse:
        lse = q.new_empty(shape[:2], dtype=torch.float32)
    return out, lse
