"""Random keys for the caches of a server that skips prefill, written as SGLang allocates them.

With zeros, every key would tie in the top-k, and every request would decode the same tokens.
"""

from typing import Any

import torch
from torch import Tensor

FP8, FP8_STD = torch.float8_e4m3fn, 64.0
PAGES_AT_ONCE = 4_096


def randomise(raw: Tensor, dtype: torch.dtype, std: float = 1.0) -> None:
    for chunk in raw.view(dtype).split(PAGES_AT_ONCE):
        chunk.copy_(torch.empty_like(chunk, dtype=torch.bfloat16).normal_(0, std).clamp_(-448, 448))


def fill_v4(_: None, pool: Any) -> None:
    data_bytes = 576 * pool.page_size
    for pages in pool.kv_buffer:
        rows = pages[:, :data_bytes].unflatten(1, (-1, 576))
        randomise(rows[..., :448], FP8, FP8_STD)
        randomise(rows[..., 448:], torch.bfloat16)
        pages[:, data_bytes:] = 127 - 6  # The exponent of 1 / FP8_STD.


def fill_index(_: None, pool: Any) -> None:
    key_bytes = 128 * pool.page_size
    for pages in pool.index_k_with_scale_buffer:
        randomise(pages[:, :key_bytes], FP8, FP8_STD)
        pages[:, key_bytes:].view(torch.float32).fill_(1 / FP8_STD)
    print(f"shim: fill {len(pool.index_k_with_scale_buffer)} indexed layers", flush=True)


def fill_dsa(_: None, pool: Any) -> None:
    for slots in pool.kv_buffer:
        if slots.dtype == torch.bfloat16:
            randomise(slots.unflatten(0, (-1, pool.page_size)), torch.bfloat16)
            continue
        rows = slots.view(torch.uint8).view(-1, pool.page_size, 656)
        randomise(rows[..., :512], FP8, FP8_STD)
        rows[..., 512:528].view(torch.float32).fill_(1 / FP8_STD)
        randomise(rows[..., 528:], torch.bfloat16)
    fill_index(None, pool)


def fill_compressor(_: None, pool: Any, **__: Any) -> None:
    """Fill the compressor's state, which SGLang leaves uninitialised for prefill to write."""
    pool.kv_score_buffer.kv_score.normal_()


FILLS = {
    "deepseek_v4_memory_pool.DeepSeekV4SingleKVPool._create_buffers": fill_v4,
    "deepseek_v4_memory_pool.DeepSeekV4IndexerPool._create_buffer": fill_index,
    "deepseek_v4_compress_state.CompressStatePool._alloc_kv_score_buffer": fill_compressor,
    "memory_pool.DSATokenToKVPool._create_index_buffers": fill_dsa,
}
