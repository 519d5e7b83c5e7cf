"""DeepSeek-V4's packed FP8 page. A token's 512 values are both its key and its value.

A page of P tokens holds P rows of 576 bytes, then P footers of 8 bytes, then padding:

    row      448 e4m3 values, then 64 bf16 RoPE values
    footer   7 exponents, one per 64 FP8 values (value = fp8 * 2**(byte - 127)), then 1 unused
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from . import spec

DIM = tl.constexpr(spec.LATENT_DIM)
FP8_DIM = tl.constexpr(448)
ROPE_DIM = tl.constexpr(spec.ROPE_DIM)
GROUP_DIM = tl.constexpr(64)
FP8_GROUPS = tl.constexpr(7)
ROW_BYTES = tl.constexpr(576)
TOKEN_BYTES = spec.TOKEN_BYTES["v4"]
FOOTER_BYTES = tl.constexpr(TOKEN_BYTES - ROW_BYTES.value)
E4M3_MAX = 448.0


def page_bytes(page_size: int) -> int:
    """Return the engine's page stride in bytes, which is a whole number of rows.

    >>> page_bytes(256), page_bytes(64), page_bytes(2)
    (149760, 37440, 1728)
    """
    return int(triton.cdiv(page_size * TOKEN_BYTES, ROW_BYTES.value) * ROW_BYTES.value)


def write_tokens(pages: Tensor, page_size: int, slots: Tensor, values: Tensor) -> None:
    """Quantise `[tokens, 512]` values into their slots."""
    groups = values[:, : FP8_DIM.value].float().unflatten(1, (-1, GROUP_DIM.value))
    exponents = (groups.abs().amax(2).clamp_min(1e-8) / E4M3_MAX).log2().ceil()
    fp8 = (groups / exponents.exp2()[..., None]).to(torch.float8_e4m3fn).flatten(1)
    rope = values[:, FP8_DIM.value :].bfloat16().contiguous()
    rows, scales = _views(pages, page_size)
    where = slots.long() // page_size, slots.long() % page_size
    rows[where] = torch.cat([fp8.view(torch.uint8), rope.view(torch.uint8)], dim=1)
    scales[where] = (exponents + 127).to(torch.uint8)


def read_tokens(pages: Tensor, page_size: int, slots: Tensor) -> Tensor:
    """Return the exact float64 `[tokens, 512]` values that the slots hold."""
    where = slots.long() // page_size, slots.long() % page_size
    rows, scales = (view[where] for view in _views(pages, page_size))
    fp8 = rows[:, : FP8_DIM.value].view(torch.float8_e4m3fn).double()
    rope = rows[:, FP8_DIM.value :].view(torch.bfloat16).double()
    factors = (scales.double() - 127).exp2().repeat_interleave(GROUP_DIM.value, dim=1)
    return torch.cat([fp8 * factors, rope], dim=1)


def _views(pages: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Return views of the rows, `[pages, P, 576]`, and of the exponents, `[pages, P, 7]`."""
    boundary, end = page_size * ROW_BYTES.value, page_size * TOKEN_BYTES
    rows = pages[:, :boundary].unflatten(1, (page_size, ROW_BYTES.value))
    footers = pages[:, boundary:end].unflatten(1, (page_size, FOOTER_BYTES.value))
    return rows, footers[..., : FP8_GROUPS.value]
