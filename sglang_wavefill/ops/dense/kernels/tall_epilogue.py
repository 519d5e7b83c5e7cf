"""The end of a segment in the tall kernel: its results go to the output, or to scratch."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.gluon_utils import prevent_hoisting
from sglang_wavefill.ops.common.partials import bound_of, pack_statistics, scale_for
from sglang_wavefill.ops.common.scheduler import statistics_index
from sglang_wavefill.ops.common.triton_utils import (
    log_sum_exp,
    reciprocal_or_zero,
    round_to,
    row_starts,
    sink_weight,
    unsplit_lse,
)

from .common import in_output, in_scratch
from .items import lanes_of


@gluon.jit
def finish(
    sinks: gl.tensor, out: gl.tuple, lse: gl.tensor, scratch: gl.tuple, v_scale: gl.tensor,
    state: gl.tuple, rows: gl.tensor, whole: gl.tensor, tile: gl.tuple,
    HEADS: gl.constexpr, GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
    SCRATCH_ROWS: gl.constexpr,
) -> gl.tuple:  # fmt: skip
    """Store a segment's statistics, and return its 16-bit results with their destination."""
    acc, row_max, row_sum = state
    DTYPE: gl.constexpr = out[0].dtype.element_ty
    PARTIAL: gl.constexpr = scratch[0].dtype.element_ty
    lanes = prevent_hoisting(0) + gl.arange(0, acc.shape[0], rows.type.layout)
    _, token, head = lanes_of(tile, lanes, GROUP, TOKENS)
    live, row = rows >= 0, rows * TOKENS + token
    # The sums below only drop an axis. With it, Triton would store each word 32 times.
    if whole:
        if sinks is not None:
            sink = gl.load(sinks + head, live, 0.0)[:, None]
        if lse is not None:
            own_lse = unsplit_lse(row_max, row_sum, None if sinks is None else sink)
            gl.store(lse + row.to(gl.int64) * HEADS + head, gl.sum(own_lse, 1), live)
        if sinks is not None:
            row_sum += sink_weight(sink, row_max)
        target, acc = in_output(out), acc * (reciprocal_or_zero(row_sum) * v_scale)
        words = acc.to(DTYPE)
    else:
        row_scale = scale_for(bound_of(acc, 1, PARTIAL))
        factor = gl.sum(row_scale * reciprocal_or_zero(row_sum) * v_scale, 1)
        packed = pack_statistics(gl.sum(log_sum_exp(row_max, row_sum), 1), factor)
        index = statistics_index(rows, token * HEADS + head, SCRATCH_ROWS)
        gl.store(scratch[1] + index, packed, live)
        target = in_scratch(scratch, HEADS, V_DIM)
        words = round_to(acc * (1 / row_scale), PARTIAL).to(DTYPE, bitcast=True)
    return words, target


@gluon.jit
def as_rows(words: gl.tensor, spare: gl.shared_memory_descriptor, ROWS: gl.constexpr) -> gl.tensor:
    """Change the results' layout so that a thread stores 16 bytes, and not 4.

    Wide results have no room to convert but in `spare`, which held their queries.
    """
    if spare is not None and spare.shape[1] == words.shape[1]:
        spare.store(words)
        return spare.load(ROWS)
    else:
        return gl.convert_layout(words, ROWS)


@gluon.jit
def store_rows(
    target: gl.tuple, rows: gl.tensor, words: gl.tensor, tile: gl.tuple,
    GROUP: gl.constexpr, TOKENS: gl.constexpr, V_DIM: gl.constexpr,
) -> None:  # fmt: skip
    lanes = prevent_hoisting(0) + gl.arange(0, words.shape[0], rows.type.layout)
    _, token, head = lanes_of(tile, lanes, GROUP, TOKENS)
    dims = gl.arange(0, words.shape[1], gl.SliceLayout(0, words.type.layout))[None, :]
    starts = gl.multiple_of(row_starts(target, rows * TOKENS + token, head)[:, None], [16, 16])
    gl.store(starts + dims, words.to(gl.int16, bitcast=True), (rows >= 0)[:, None] & (dims < V_DIM))
