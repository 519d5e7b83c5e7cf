"""Checks the indexer's arguments by name. Nothing here reads device memory."""

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.ops.common.validate import expect_tensor
from sglang_wavefill.planner.plan import MAX_TOKENS
from sglang_wavefill.planner.waves import ceil_div

from .params import DIM, PAGE_BYTES, PAGE_KEYS, IndexerParams
from .spec import MAX_HEADS

# These keep the kernel's 32-bit arithmetic exact.
MAX_ROWS = 1 << 20
MAX_LISTED_PAGES = 1 << 24
MAX_SPAN = 2**31 - 1
# As DeepGEMM pads its rows, which top-k kernels rely on for their wide loads.
ROW_MULTIPLE = 256


def expect_params(params: IndexerParams) -> None:
    q, pages, page_table = params.q, params.pages, params.page_table
    expect_tensor("q", q, (torch.float8_e4m3fn,), ("rows", "heads", DIM.value), None)
    rows, heads, _ = q.shape
    if not 1 <= heads <= MAX_HEADS or rows > MAX_ROWS:
        raise InvalidArgument(f"q must have 1 to {MAX_HEADS} heads, and at most {MAX_ROWS} rows")
    expect_tensor("pages", pages, (torch.uint8,), ("pages", PAGE_BYTES), q.device)
    expect_tensor("weights", params.weights, (torch.float32,), (rows, heads), q.device)
    expect_tensor("lengths", params.lengths, (torch.int32,), (rows,), q.device)
    expect_tensor("page_table", page_table, (torch.int32,), ("batch", "width"), q.device)
    if rows not in (len(page_table) * tokens for tokens in range(1, MAX_TOKENS + 1)):
        raise InvalidArgument(
            f"page_table has {len(page_table)} rows, and q must have 1 to {MAX_TOKENS} for each, "
            f"not {rows} in all"
        )
    if page_table.numel() > MAX_LISTED_PAGES:
        raise InvalidArgument(f"page_table has more than {MAX_LISTED_PAGES} entries")
    for name, span in (
        ("page_table", len(page_table) * page_table.stride(0)),
        ("pages", pages.stride(0)),
    ):
        if span > MAX_SPAN:
            raise InvalidArgument(f"{name} has its rows too far apart")
    for name, tensor in (("q", q), ("pages", pages)):
        if any(n % 16 for n in (tensor.data_ptr(), *tensor.stride()[:-1])):
            raise InvalidArgument(f"{name} must have its rows aligned to 16 bytes")


def expect_logits(out: Tensor, q: Tensor) -> None:
    expect_tensor("out", out, (torch.float32,), (len(q), "columns"), q.device)
    if out.numel() and len(out) > 1 and out.stride(0) < out.shape[1]:
        raise InvalidArgument("out has rows that overlap")


def allocate_logits(q: Tensor, page_table: Tensor) -> Tensor:
    """Return float32 `[rows, columns]`, with a column for each key that the table can list."""
    expect_tensor("q", q, (torch.float8_e4m3fn,), ("rows", "heads", "dim"), None)
    expect_tensor("page_table", page_table, (torch.int32,), ("batch", "width"), q.device)
    return q.new_empty(q.shape[0], page_table.shape[1] * PAGE_KEYS.value, dtype=torch.float32)


def allocate_padded_logits(q: Tensor, columns: int) -> Tensor:
    """Return float32 `[rows, columns]`, with rows as far apart as an engine's top-k expects."""
    padded = ceil_div(columns, ROW_MULTIPLE) * ROW_MULTIPLE
    return q.new_empty(len(q), padded, dtype=torch.float32)[:, :columns]
