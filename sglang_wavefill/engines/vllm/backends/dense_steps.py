"""Divides a dense model's step: its first requests may be ours, and the rest are stock's."""

from typing import Any, NamedTuple

from sglang_wavefill.ops.dense.spec import DenseSpec

MIN_MIXED_BYTES: float = 128 << 20
"""What a layer must read for a mixed step's decodes, for us to take them.

No graph holds such a step's attention, so the host pays for each further launch.
"""


class Step(NamedTuple):
    """One step, as vLLM describes it to a group of layers."""

    common: Any = None
    metadata: Any = None
    """Stock's metadata for the whole step. The layers get this object."""
    requests: int = 0
    """How many of the first requests are ours."""
    rest: Any = None
    """Stock's metadata for the others, where vLLM does not itself set them apart."""


def leading_decodes(common: Any, tokens: int) -> int:
    """Return how many of a step's first requests have exactly so many tokens.

    Only their rows follow from their numbers. A graph's padding has none, and counts among them if
    nothing else follows.
    """
    if common.max_query_len == tokens == 1:
        return int(common.num_reqs)
    starts = common.query_start_loc_cpu.numpy()
    is_other = starts[1:] - starts[:-1] != tokens
    first = int(is_other.argmax()) if is_other.any() else len(is_other)
    return int(common.num_reqs) if first and starts[first] == starts[-1] else first


def is_worth_dividing(common: Any, requests: int, spec: DenseSpec, ranks: int) -> bool:
    """Return whether to take a step's first `requests`, though stock must run the others."""
    lengths, images = common.seq_lens_cpu_upper_bound, common.mm_req_doc_ranges or {}
    if not requests or lengths is None or any(images.values()):
        return False
    keys = int(lengths.numpy()[:requests].clip(max=spec.window or None).sum()) // ranks
    return keys * spec.kv_heads * spec.key_bytes >= MIN_MIXED_BYTES


def after(common: Any, requests: int, tokens: int) -> Any:
    """Return the step without its first `requests`, in what FlashAttention and Triton read."""
    rows = requests * tokens
    return common.replace(
        num_reqs=common.num_reqs - requests,
        num_actual_tokens=common.num_actual_tokens - rows,
        query_start_loc=common.query_start_loc[requests:] - rows,
        query_start_loc_cpu=common.query_start_loc_cpu[requests:] - rows,
        seq_lens=common.seq_lens[requests:],
        seq_lens_cpu_upper_bound=common.seq_lens_cpu_upper_bound[requests:],
        block_table_tensor=common.block_table_tensor[requests:],
        slot_mapping=common.slot_mapping[rows:],
    )
