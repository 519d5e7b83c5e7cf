"""The indexer in float64, and seeded inputs for the start-up check, benchmark and tests."""

import math
from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

from sglang_wavefill.ops.common.selftest import POISON
from sglang_wavefill.planner.waves import ceil_div

from .params import DIM, PAGE_BYTES, PAGE_KEYS, SCALES_AT, IndexerParams
from .spec import IndexerSpec


def indexer_reference(params: IndexerParams) -> Tensor:
    """Return the float64 logits `[rows, max_keys]`, with NaN past each row's length."""
    out = params.weights.new_full((len(params.q), params.max_keys), math.nan, dtype=torch.float64)
    for row, length in enumerate(params.lengths.clamp(0, params.max_keys).tolist()):
        listed = params.page_table[
            row // params.tokens, : math.ceil(length / PAGE_KEYS.value)
        ].long()
        exists = (listed >= 0) & (listed < len(params.pages))
        pages = params.pages[listed.where(exists, 0)]
        keys = pages[:, : SCALES_AT.value].view(torch.float8_e4m3fn).double().view(-1, DIM.value)
        scales = pages[:, SCALES_AT.value : PAGE_BYTES].view(torch.float32).double().flatten()
        logits = (keys @ params.q[row].double().T).relu() @ params.weights[row].double() * scales
        logits[~exists.repeat_interleave(PAGE_KEYS.value)] = -math.inf
        out[row, :length] = logits[:length]
    return out


def random_params(
    spec: IndexerSpec, lengths: Sequence[int], device: torch.device | str, width: int = 0,
    unused: int = POISON,
) -> IndexerParams:  # fmt: skip
    """Return seeded inputs for requests of these lengths, on shuffled pages.

    Other slots, page 0's too, are filled with the byte `unused`. A length is that of the request's
    last token, and each earlier token has one key fewer.
    """
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=torch.float16)
    counts = [ceil_div(length, PAGE_KEYS.value) for length in lengths]
    listed, keys = (torch.tensor(each, device=device)[:, None] for each in (counts, lengths))
    columns = torch.arange(max(width, *counts, 1), device=device)
    page_table = torch.zeros(len(lengths), len(columns), dtype=torch.int32, device=device)
    page_table[columns < listed] = (
        1 + torch.randperm(sum(counts), generator=generator, device=device).int()
    )

    pages = page_table.new_empty(sum(counts) + 1, PAGE_BYTES, dtype=torch.uint8)
    values, scales = pages[:, : SCALES_AT.value], pages[:, SCALES_AT.value :].view(torch.float32)
    values.copy_(normal(values.shape).mul_(64).to(torch.float8_e4m3fn).view(torch.uint8))
    scales.copy_(normal(scales.shape).mul_(0.25).exp_() / 64)
    filled = torch.zeros(len(pages), 1, dtype=torch.int64, device=device)
    filled[page_table[columns < listed], 0] = (keys - columns * PAGE_KEYS.value)[columns < listed]
    past = torch.arange(PAGE_KEYS.value, device=device) >= filled
    for stored in (values, scales.view(torch.uint8)):
        stored.unflatten(1, (PAGE_KEYS.value, -1)).masked_fill_(past[..., None], unused)

    rows = (len(lengths) * spec.tokens, spec.heads)
    q = normal(*rows, DIM.value).mul_(64).to(torch.float8_e4m3fn)
    by_token = (keys - torch.arange(spec.tokens, device=device).flip(0)).clamp(min=0)
    return IndexerParams(
        q, pages, normal(rows).float() / 4_096, by_token.flatten().int(), page_table
    )
