"""vLLM's own DSA layers, with caches of random keys, and float64 attention over those."""

from itertools import accumulate
from unittest.mock import MagicMock, patch

import torch
import vllm
from vllm.model_executor.models.deepseek_v2 import DeepseekV2MLAAttention

from sglang_wavefill.ops.sparse import dsa_layout
from tests.helpers import DEVICE

from . import engine, indexer_engine

LAYERS, HEADS, RANK, NOPE, ROPE, TOP_K = 2, 8, 512, 128, 64, 128
PREFIXES = [f"model.layers.{index}.attn" for index in range(LAYERS)]
EVENTS = ("logical_topk_ready", "physical_topk_ready")
V32 = {
    "architectures": ["DeepseekV32ForCausalLM"], "model_type": "deepseek_v32",
    "num_hidden_layers": LAYERS, "hidden_size": 256, "intermediate_size": 64, "vocab_size": 256,
    "num_attention_heads": HEADS, "num_key_value_heads": HEADS, "q_lora_rank": 128,
    "kv_lora_rank": RANK, "qk_nope_head_dim": NOPE, "qk_rope_head_dim": ROPE, "v_head_dim": NOPE,
    "index_n_heads": 16, "index_head_dim": 128, "index_topk": TOP_K,
    "max_position_embeddings": 4_096, "torch_dtype": "bfloat16",
}  # fmt: skip
V32_TP8 = V32 | {"num_attention_heads": 16, "num_key_value_heads": 16, "index_n_heads": 64}
# As in GLM-5.2, its last layer has no indexer, and attends to the keys of the one before.
GLM = V32 | {
    "architectures": ["GlmMoeDsaForCausalLM"], "model_type": "glm_moe_dsa",
    "index_topk_pattern": "FS",
}  # fmt: skip


def dsa_server(folder, backend, *flags, model=V32):
    """Its `layers` are the attention layers themselves, which in 0.26 lie within a wrapper."""

    def make(config):
        chosen = torch.full((engine.CONTEXT, TOP_K), -1, dtype=torch.int32)
        for layer in (_wrapped_layers if engine.OLDEST else _layers)(config, chosen):
            for parameter in layer.parameters():
                parameter.data.normal_(std=RANK**-0.5)
            layer.process_weights_after_loading(*[config.model_config.dtype] * engine.OLDEST)
            yield layer

    flags = *engine.FLAG, f"-ac.backend_per_kind.mla_attention={backend}", *flags
    return engine.Server(engine.resolve(folder, model, "--block-size", "64", *flags), make)


def _wrapped_layers(config, chosen):
    hf_config = config.model_config.hf_config
    for prefix in PREFIXES:
        yield DeepseekV2MLAAttention(
            config, hf_config, hf_config.hidden_size, hf_config.num_attention_heads, NOPE, ROPE,
            NOPE, hf_config.q_lora_rank, hf_config.kv_lora_rank, cache_config=config.cache_config,
            prefix=prefix, topk_indices_buffer=chosen,
        ).mla_attn.mla_attn  # fmt: skip


def _layers(config, chosen):
    from vllm.models.deepseek_v32.attention import DeepseekV32Attention
    from vllm.v1.attention.backends.mla.index_group import SparseMLAIndexGroupBuilder

    groups = SparseMLAIndexGroupBuilder(chosen)
    for prefix in PREFIXES:
        layer = DeepseekV32Attention(
            config, config.model_config.hf_config, prefix, chosen, index_group_builder=groups
        )
        if DEVICE == "cpu":  # It has no streams to order.
            for name in ("side_stream", "_current_stream", *EVENTS):
                setattr(groups.current_group, name, MagicMock())
        yield layer


def fill_caches(server):
    """With random keys. Page 0, which padding points at, holds NaN."""
    server.allocate_caches(16 << 20)
    for layer in server.layers:
        pages, size = rows_of(layer)
        slots = torch.arange(size, len(pages) * size, device=DEVICE)
        dsa_layout.write_tokens(pages, size, slots, torch.randn(len(slots), RANK + ROPE).to(DEVICE))
        pages[0] = 0xFF
        if layer.indexer:
            indexer_engine.fill_keys(layer.indexer.indexer_op)
    return server


def rows_of(layer):
    return layer.kv_cache.flatten(1).view(torch.uint8), layer.kv_cache.shape[1]


def attend(layer, batch, rows):
    """Run the layer's indexer and attention, as its `forward` does once it has stored the keys.

    Returns the absorbed query and the result of `forward_mqa`, and the indexer's inputs.
    """
    q = torch.randn(rows, layer.num_heads, NOPE + ROPE, device=DEVICE).bfloat16() * 2
    index = layer.indexer and indexer_engine.queries(layer.indexer.n_head, rows)
    out, forward_mqa, calls = q.new_empty(rows, layer.num_heads * NOPE), layer.impl.forward_mqa, []

    def record(absorbed, *rest):
        calls.append((torch.cat(absorbed, -1), forward_mqa(absorbed, *rest)[0]))
        return calls[-1][1], None

    with patch.object(layer.impl, "forward_mqa", record):
        if engine.OLDEST:
            if index:
                indexer_engine.choose(layer.indexer.indexer_op, *index)
            layer.forward_impl(q, q, q, layer.kv_cache, batch.metadata[layer.layer_name], out)
        else:
            nope, rope = q.split([NOPE, ROPE], -1)
            latent = torch.bmm(nope.transpose(0, 1), layer.W_UK_T).transpose(0, 1)
            index_q, weights = index or (None, None)
            name = [layer.layer_name] * (vllm.__version__ != "0.35.0")
            layer._sparse_indexer_and_attn(
                None, q, nope, rope, index_q, None, weights, None, None, latent, rope, out, *name
            )
    ((absorbed, result),) = calls
    return absorbed, result, index


def reference(layer, batch, queries, q):
    """Attend each row to the positions that the indexer has chosen. Padding gives zeros."""
    pages, size = rows_of(layer)
    out = q.new_zeros(len(q), layer.num_heads, RANK, dtype=torch.float64)
    for table, end, count in zip(
        batch.tables[layer.layer_name], accumulate(queries), queries, strict=True
    ):
        for row in range(end - count, end):
            chosen = layer.impl.topk_indices_buffer[row].long()
            chosen = chosen[chosen >= 0]
            keys = dsa_layout.read_tokens(pages, size, table[chosen // size] * size + chosen % size)
            out[row] = (q[row].double() @ keys.T * layer.scale).softmax(1) @ keys[:, :RANK]
    return out
