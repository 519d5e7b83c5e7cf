"""`indexer_logits`, which plans, prepares and runs in one call."""

from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.ops.common.compile_cache import discard_damaged_entries
from sglang_wavefill.ops.common.interface import custom_op
from sglang_wavefill.ops.common.validate import expect_gpu
from sglang_wavefill.planner.overrides import Overrides

from .arguments import allocate_logits, expect_logits, expect_params
from .config import KEY_BLOCKS, WARP_COUNTS
from .launch import KERNEL_NAMES
from .params import IndexerParams
from .scorer import IndexerScorer
from .spec import IndexerSpec


def indexer_logits(
    q: Tensor,
    pages: Tensor,
    weights: Tensor,
    lengths: Tensor,
    page_table: Tensor,
    *,
    key_block: int | None = None,
    warps: int | None = None,
    out: Tensor | None = None,
) -> Tensor:
    """Return the FP8 paged MQA logits from which V4 and DSA take their top-k.

    A key's logit is its scale times the sum over heads of `weight * relu(q · key)`.

    Args:
        q: e4m3 `[rows, heads, 128]`, with 1 to 64 heads.
        pages: uint8 `[pages, 8448]`. Each holds 64 keys of 128 e4m3 values, then 64 float32 scales.
        weights: float32 `[rows, heads]`.
        lengths: int32 `[rows]`, each row's count of keys.
        page_table: int32 `[batch, width]`. The keys of a page outside the pool, such as -1, score
            minus infinity. If `rows` is a multiple of `batch`, so many draft tokens in a row share
            each request's pages.
        key_block: Keys that a CTA takes at a time: 64, 128 or 256. `None` lets the planner choose.
        warps: Of a CTA: 4, 8 or 16, and at most one for 16 keys.
        out: Where to put the result, float32 `[rows, columns]`. It may have any number of columns.

    Returns:
        float32 `[rows, 64 * width]`. Columns past a row's length are not written.

    Raises:
        ValueError: An argument has the wrong shape, dtype or device. The message names it.
    """
    if out is None:
        out = allocate_logits(q, page_table)
    _score(q, pages, weights, lengths, page_table, key_block, warps, out)
    return out


@custom_op("indexer_logits", mutates=("out",))
def _score(
    q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor, page_table: Tensor,
    key_block: int | None, warps: int | None, out: Tensor,
) -> None:  # fmt: skip
    params = IndexerParams(q, pages, weights, lengths, page_table)
    expect_params(params)
    _expect_choice("key_block", key_block, KEY_BLOCKS)
    _expect_choice("warps", warps, WARP_COUNTS)
    gpu, overrides = expect_gpu("q", q.device), Overrides(key_block=key_block, indexer_warps=warps)
    if len(q) == 0:
        expect_logits(out, q)
        return
    discard_damaged_entries(KERNEL_NAMES)
    spec = IndexerSpec(q.shape[1], params.tokens)
    scorer = IndexerScorer(spec, q.device, selftest=False, gpu=gpu, overrides=overrides)
    meta = scorer.prepare(scorer.plan(len(page_table)), lengths, page_table)
    scorer.run(meta, q, pages, weights, out=out)


def _expect_choice(name: str, value: int | None, allowed: tuple[int, ...]) -> None:
    if value is not None and not (isinstance(value, int) and value in allowed):
        raise InvalidArgument(f"{name} must be None or one of {allowed}, not {value!r}")
