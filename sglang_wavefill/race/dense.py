"""The race of a dense layer, and all that it must know of how a server holds that layer."""

from dataclasses import dataclass
from typing import Any

from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.plan import MAX_CONTEXT

from .base import MAX_RACED_BATCH, Race, ladder

FLASHMLA_PAGE_SIZE = 64


@dataclass(frozen=True, kw_only=True)
class Serving:
    """How a server holds and calls a dense layer. Dtypes are given by their names in torch."""

    dtype: str = "bfloat16"
    cache_dtype: str = "bfloat16"
    capped: bool = False
    sinks_dtype: str | None = None
    live_scales: bool = False
    lse: bool = False
    narrow_q: bool = False
    """Whether the layer has narrowed q to the cache's FP8, before either kernel is called."""
    page_size: int = 1
    heads_first: bool = False
    """Whether a page keeps each head's tokens together, which engines call HND."""
    context_limit: int = MAX_CONTEXT
    splits: int = 0
    """The server's limit on the stock kernel's splits, or 0 for its default."""
    scheduled: bool = True
    """Whether FlashAttention 3 may be given a schedule that is made once a step."""


@dataclass(frozen=True, kw_only=True)
class DenseRace(Race):
    spec: DenseSpec
    serving: Serving
    shares: bool
    """Whether the server looks for shared prefixes."""

    def __str__(self) -> str:
        return f"{self.spec} against {self.stock}"


def serving_of(key: Any, **engine_choices: Any) -> Serving:
    """Describe the layers of a `KernelKey`, with the engine's choices for the other fields."""
    dtype, cache_dtype, sinks_dtype = (
        str(each).removeprefix("torch.") for each in (key.dtype, key.cache_dtype, key.sinks_dtype)
    )
    return Serving(
        dtype=dtype, cache_dtype=cache_dtype, sinks_dtype=sinks_dtype if key.sinks_dtype else None,
        capped=key.capped, live_scales=key.live_scales, lse=key.lse, **engine_choices,
    )  # fmt: skip


def batches_up_to(requests: int) -> tuple[int, ...]:
    """Return a few sizes at which to report routes. A larger batch follows the last one's route."""
    return ladder(min(requests, MAX_RACED_BATCH))
