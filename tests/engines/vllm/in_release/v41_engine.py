"""vLLM's own V4.1 attention layers, of the class that it chooses for the arguments and the card."""

import sys
from importlib import import_module
from unittest.mock import MagicMock, patch

import torch

from . import engine
from . import v4_engine as v4

PACKAGE = "vllm.models.deepseek_v41"
HOPPER = f"{PACKAGE}.nvidia.specialized_decode.hopper"
CUTE_MODULES = (
    "cuda", "cuda.bindings", "cuda.bindings.driver", "cutlass", "cutlass.cute",
    "cutlass.cute.nvgpu", "cutlass.cute.runtime", "cutlass.cutlass_dsl", "cutlass._mlir",
    "cutlass._mlir.dialects",
)  # fmt: skip
# Layers 2 and 3 read layer 1's cache, and layer 3 has an indexer of its own. Layer 5 follows 4.
RATIOS, KV_SOURCES, INDEX_SOURCES = [0, 2, 2, 2, 1, 1], [1, 4], [1, 3, 4]
TEXT = v4.V4 | {
    "model_type": "deepseek_v41_text", "num_hidden_layers": len(RATIOS), "compress_ratios": RATIOS,
    "kv_source_layer_ids": KV_SOURCES, "index_source_layer_ids": INDEX_SOURCES, "index_n_heads": 32,
}  # fmt: skip
del TEXT["architectures"]
V41 = {
    "architectures": ["DeepseekV41ForCausalLM"], "model_type": "deepseek_v41", "text_config": TEXT,
    "torch_dtype": "bfloat16",
}  # fmt: skip


def import_without_cute(name):
    """vLLM's Hopper kernels are written in the CuTe DSL, which needs a GPU's toolchain."""
    absent = {each: MagicMock() for each in CUTE_MODULES if each not in sys.modules}
    sys.modules.update(absent)
    try:
        return import_module(name)
    finally:
        for each in absent:
            del sys.modules[each]


class Model(torch.nn.ModuleList):
    decoder_replay_layers = None


def layer_class(config):
    model = import_module(f"{PACKAGE}.nvidia.model")
    import_without_cute(f"{HOPPER}.attention")
    on_sm90 = engine.current_platform.is_device_capability(90)
    with patch.object(model, "is_hopper", lambda: on_sm90):  # It also asks for a CUDA platform.
        return model._select_dsv4_attn_cls(config)


def v41_server(folder, *flags, kind=None, holder=Model):
    def make(config):
        chosen = torch.full((engine.CONTEXT, v4.TOP_K), -1, dtype=torch.int32)
        for index in range(len(RATIOS)):
            layer = (kind or layer_class(config))(config, f"model.layers.{index}.attn", chosen)
            layer.attn_sink.data[: v4.HEADS] = torch.randn(v4.HEADS) + 2
            yield layer

    return engine.Server(engine.resolve(folder, V41, *engine.FLAG, *flags), make, holder)


def prepare(server, batch, chosen):
    """Stores each request's keys and leaves NaN elsewhere, then yields the layers in order.

    With each comes the keys that each row sees. `chosen` has the most keys that each indexer picks.
    """
    caches = [each.swa_cache_layer for each in server.layers]
    caches += [server.layers[index] for index in KV_SOURCES]
    for cache in caches:  # They all lie in one pool.
        cache.kv_cache.fill_(0xFF)
    stored = {
        cache.prefix: [
            v4.store_keys(cache.kv_cache, table, torch.arange(length // ratio))
            for table, length in zip(batch.tables[cache.prefix], batch.lengths, strict=True)
        ]
        for cache in caches
        for ratio in [getattr(cache, "compress_ratio", 1)]
    }
    window = batch.metadata[caches[0].prefix]
    queries = window.query_start_loc_cpu.diff().tolist()
    # A row of padding is a request with no keys.
    ends = [(r, n - i) for r, n in enumerate(batch.lengths) for i in range(queries[r] or 1)[::-1]]
    for layer in server.layers:
        if layer.is_index_source:
            most, ratio = chosen[layer.layer_id], layer.compress_ratio
            picks = [torch.randperm(end // ratio)[:most] for _, end in ends]
            layer.topk_indices_buffer.fill_(-1)
            for row, pick in zip(layer.topk_indices_buffer, picks, strict=False):
                row[: len(pick)] = pick
        seen = [stored[layer.swa_cache_layer.prefix][r][:end][-v4.WINDOW :] for r, end in ends]
        if layer.compress_ratio:
            extra = stored[layer.compressed_cache_prefix]
            rows = zip(seen, ends, picks, strict=True)
            seen = [torch.cat([keys, extra[r][pick]]) for keys, (r, _), pick in rows]
        yield layer, seen


def attend(layer, q):
    """Within `server.running`, so that a pass has one forward context, as it has in a model."""
    out = torch.full_like(q, torch.nan)
    layer.forward_mqa(q, None, torch.zeros(len(q)).long(), out)
    return out[:, : layer.n_local_heads]
