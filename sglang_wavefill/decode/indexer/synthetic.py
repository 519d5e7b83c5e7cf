"""Seeded indexer inputs for the start-up check, the benchmark and the tests."""

from collections.abc import Sequence
from functools import partial

import torch

from ...kernels.indexer.call import DIM, PAGE_BYTES, PAGE_KEYS, SCALES_AT, IndexerCall
from ...planner.indexer import Indexer
from ...planner.occupancy import ceil_div
from ..poison import POISON


def random_call(
    indexer: Indexer, lengths: Sequence[int], device: torch.device | str, width: int = 0,
    unused: int = POISON,
) -> IndexerCall:  # fmt: skip
    """Requests on shuffled pages. Other slots, page 0's too, are filled with the byte `unused`.

    A length is that of the request's last token. Each earlier token has one key fewer.
    """
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device, dtype=torch.float16)
    counts = [ceil_div(length, PAGE_KEYS.value) for length in lengths]
    listed, keys = (torch.tensor(each, device=device)[:, None] for each in (counts, lengths))
    columns = torch.arange(max(width, *counts, 1), device=device)
    table = torch.zeros(len(lengths), len(columns), dtype=torch.int32, device=device)
    table[columns < listed] = (
        1 + torch.randperm(sum(counts), generator=generator, device=device).int()
    )

    pages = table.new_empty(sum(counts) + 1, PAGE_BYTES, dtype=torch.uint8)
    values, scales = pages[:, : SCALES_AT.value], pages[:, SCALES_AT.value :].view(torch.float32)
    values.copy_(normal(values.shape).mul_(64).to(torch.float8_e4m3fn).view(torch.uint8))
    scales.copy_(normal(scales.shape).mul_(0.25).exp_() / 64)
    filled = torch.zeros(len(pages), 1, dtype=torch.int64, device=device)
    filled[table[columns < listed], 0] = (keys - columns * PAGE_KEYS.value)[columns < listed]
    past = torch.arange(PAGE_KEYS.value, device=device) >= filled
    for stored in (values, scales.view(torch.uint8)):
        stored.unflatten(1, (PAGE_KEYS.value, -1)).masked_fill_(past[..., None], unused)

    rows = (len(lengths) * indexer.tokens, indexer.heads)
    q = normal(*rows, DIM.value).mul_(64).to(torch.float8_e4m3fn)
    by_token = (keys - torch.arange(indexer.tokens, device=device).flip(0)).clamp(min=0)
    return IndexerCall(q, pages, normal(rows).float() / 4_096, by_token.flatten().int(), table)
