"""The rows of DeepSeek-V3.2 and GLM-5. All 576 values are the key, and the first 512 the value.

A page is its tokens' rows, one after another, in one of two forms:

    dsa        512 e4m3 values, 4 float32 scales (one per 128 values), then 64 bf16 RoPE values
    dsa_bf16   576 bf16 values
"""

import torch
import triton.language as tl
from torch import Tensor

from .spec import TOKEN_BYTES
from .v4_layout import DIM, E4M3_MAX, ROPE_DIM

KEY_DIM: int = DIM.value + ROPE_DIM.value
SCALES = tl.constexpr(4)
SCALED_DIM = tl.constexpr(DIM.value // SCALES.value)
FP8_ROW_BYTES = tl.constexpr(TOKEN_BYTES["dsa"])
BF16_ROW_BYTES = tl.constexpr(TOKEN_BYTES["dsa_bf16"])


def write_tokens(pages: Tensor, page_size: int, slots: Tensor, values: Tensor) -> None:
    """Store `[tokens, 576]` values into their slots, quantised if the rows are."""
    rows, fields = _rows(pages, page_size), [values.bfloat16()]
    if rows.shape[2] == FP8_ROW_BYTES.value:
        groups = values[:, : DIM.value].float().unflatten(1, (SCALES.value, -1))
        scales = groups.abs().amax(2).clamp_min(1e-8) / E4M3_MAX
        fp8 = (groups / scales[..., None]).to(torch.float8_e4m3fn).flatten(1)
        fields = [fp8, scales, values[:, DIM.value :].bfloat16().contiguous()]
    stored = torch.cat([field.view(torch.uint8) for field in fields], dim=1)
    rows[slots.long() // page_size, slots.long() % page_size] = stored


def read_tokens(pages: Tensor, page_size: int, slots: Tensor) -> Tensor:
    """Return the exact float64 `[tokens, 576]` values that the slots hold."""
    rows = _rows(pages, page_size)[slots.long() // page_size, slots.long() % page_size]
    if rows.shape[1] == BF16_ROW_BYTES.value:
        return rows.view(torch.bfloat16).double()
    fp8, scales, rope = rows.split([DIM.value, 4 * SCALES.value, 2 * ROPE_DIM.value], dim=1)
    factors = scales.view(torch.float32).double().repeat_interleave(SCALED_DIM.value, dim=1)
    latent = fp8.view(torch.float8_e4m3fn).double() * factors
    return torch.cat([latent, rope.view(torch.bfloat16).double()], dim=1)


def holds_bf16(pages: Tensor, page_size: int) -> bool:
    return bool(pages.shape[1] == page_size * BF16_ROW_BYTES.value)


def _rows(pages: Tensor, page_size: int) -> Tensor:
    width = (BF16_ROW_BYTES if holds_bf16(pages, page_size) else FP8_ROW_BYTES).value
    return pages[:, : page_size * width].unflatten(1, (page_size, width))
