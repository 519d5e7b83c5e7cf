"""vLLM's own V4 attention layers, with caches of known keys, and float64 attention over those."""

import json

import torch
from vllm.models.deepseek_v4.common.ops import quantize_and_insert_k_cache
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

from tests.helpers import DEVICE, ROOT

from . import engine

HEADS, DIM, FP8_DIM, WINDOW, TOP_K = 8, 512, 448, 128, 512
CACHE_BYTES = 64 << 20
FLASH = json.loads((ROOT / "scripts/server_bench/v4_flash_small_experts.json").read_text())
V4 = FLASH | {
    "num_attention_heads": HEADS, "o_groups": 1, "hidden_size": 256, "q_lora_rank": 128,
    "o_lora_rank": 128, "num_hidden_layers": 4, "compress_ratios": [0, 4, 128, 4],
    "max_position_embeddings": 4_096,
}  # fmt: skip
V4["rope_scaling"] |= {"original_max_position_embeddings": 256}
del V4["quantization_config"]


def v4_server(folder, *flags, kind=DeepseekV4FlashMLAAttention, heads=HEADS):
    def make(config):
        chosen = torch.full((engine.CONTEXT, TOP_K), -1, dtype=torch.int32)
        for index in range(V4["num_hidden_layers"]):
            layer = kind(config, f"model.layers.{index}.attn", topk_indices_buffer=chosen)
            layer.attn_sink.data[:heads] = torch.randn(heads) + 2
            yield layer

    flags = *engine.FLAG, "--kv-cache-dtype", "fp8", "--block-size", "256", *flags
    model = V4 | {"index_topk": TOP_K, "num_attention_heads": heads}
    return engine.Server(engine.resolve(folder, model, *flags), make)


def store_keys(pages, table, positions):
    """Through vLLM's own kernel. They are values that FP8 holds exactly."""
    keys = torch.randn(len(positions), DIM, device=DEVICE).bfloat16()
    keys[:, :FP8_DIM] = keys[:, :FP8_DIM].to(torch.float8_e4m3fn)
    size = pages.shape[1]
    slots = table[positions // size].long() * size + positions % size
    if len(keys):
        quantize_and_insert_k_cache(keys, pages.flatten(1), slots, size)
    return keys.double()


def prepare(layer, batch):
    """Stores the keys that each request may see, leaves NaN elsewhere, and returns them."""
    caches = [layer.swa_cache_layer, layer][: 1 + (layer.compress_ratio > 1)]
    for cache in caches:
        cache.kv_cache.fill_(0xFF)
    layer.topk_indices_buffer.fill_(-1)
    seen = []
    for request, length in enumerate(batch.lengths):
        positions = [torch.arange(max(length - WINDOW, 0), length)]
        positions.append(torch.arange(length // layer.compress_ratio))
        if layer.compress_ratio == 4:  # An indexer's choice, of as many for each layer.
            positions[1] = torch.randperm(len(positions[1]))[:24]
            layer.topk_indices_buffer[request, : len(positions[1])] = positions[1]
        stored = (
            store_keys(cache.kv_cache, batch.tables[cache.prefix][request], each.to(DEVICE))
            for cache, each in zip(caches, positions, strict=False)
        )
        seen.append(torch.cat([*stored]))
    return seen


def reference(layer, q, seen):
    rows, heads = [], layer.n_local_heads
    for queries, keys in zip(q[:, :heads].double(), seen, strict=True):
        logits = torch.cat([queries @ keys.T * layer.scale, layer.attn_sink[:heads, None]], 1)
        rows.append(logits.softmax(1)[:, :-1] @ keys)
    return torch.stack(rows)


def attend(server, layer, batch, q):
    out = torch.full_like(q, torch.nan)
    with server.running(batch):
        layer.forward_mqa(q, None, torch.zeros(len(q), device=DEVICE).long(), out)
    return out[:, : layer.n_local_heads]


def queries(layer, rows):
    """With NaN in the heads that vLLM pads them to."""
    q = torch.randn(rows, layer.padded_heads, DIM, device=DEVICE).bfloat16()
    q[:, layer.n_local_heads :] = torch.nan
    return q
