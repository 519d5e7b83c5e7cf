"""Refuses, by name, any argument that the indexer would misread. Reads no device memory."""

import torch

from ...kernels.indexer.call import DIM, PAGE_BYTES, IndexerCall
from ...planner.indexer import MAX_HEADS
from ...planner.layers import MAX_TOKENS
from ..expect import expect_tensor

# These keep the kernel's 32-bit arithmetic exact.
MAX_ROWS = 1 << 20
MAX_LISTED_PAGES = 1 << 24
MAX_SPAN = 2**31 - 1


def validate_indexer(call: IndexerCall) -> None:
    q, pages, table = call.q, call.pages, call.page_table
    expect_tensor("q", q, (torch.float8_e4m3fn,), ("rows", "heads", DIM.value), None)
    rows, heads, _ = q.shape
    if not 1 <= heads <= MAX_HEADS or rows > MAX_ROWS:
        raise ValueError(f"q must have 1 to {MAX_HEADS} heads, and at most {MAX_ROWS} rows")
    expect_tensor("pages", pages, (torch.uint8,), ("pages", PAGE_BYTES), q.device)
    expect_tensor("weights", call.weights, (torch.float32,), (rows, heads), q.device)
    expect_tensor("lengths", call.lengths, (torch.int32,), (rows,), q.device)
    expect_tensor("page_table", table, (torch.int32,), ("batch", "width"), q.device)
    if rows not in (len(table) * tokens for tokens in range(1, MAX_TOKENS + 1)):
        raise ValueError(
            f"page_table has {len(table)} rows, and q must have 1 to {MAX_TOKENS} for each, "
            f"not {rows} in all"
        )
    if table.numel() > MAX_LISTED_PAGES:
        raise ValueError(f"page_table has more than {MAX_LISTED_PAGES} entries")
    for name, span in (("page_table", len(table) * table.stride(0)), ("pages", pages.stride(0))):
        if span > MAX_SPAN:
            raise ValueError(f"{name} has its rows too far apart")
    for name, tensor in (("q", q), ("pages", pages)):
        if any(n % 16 for n in (tensor.data_ptr(), *tensor.stride()[:-1])):
            raise ValueError(f"{name} must have its rows aligned to 16 bytes")
