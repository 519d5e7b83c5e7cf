"""vLLM's own GQA and MLA layers, and float64 attention over their caches as vLLM shapes them."""

import torch
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear

from sglang_wavefill.engines.vllm.backends.dense_layers import causal_impl
from tests.helpers import DEVICE

from . import engine

HEADS, KV_HEADS, DIM = 4, 2, 128
MLA_HEADS, RANK, NOPE, ROPE = 16, 512, 128, 64
SCALES = {"_q_scale": 0.5, "_k_scale": 0.7, "_v_scale": 1.3}
V2_LITE = engine.LLAMA | {
    "architectures": ["DeepseekV2ForCausalLM"], "model_type": "deepseek_v2",
    "num_attention_heads": MLA_HEADS, "num_key_value_heads": MLA_HEADS, "kv_lora_rank": RANK,
    "q_lora_rank": None, "qk_nope_head_dim": NOPE, "qk_rope_head_dim": ROPE, "v_head_dim": NOPE,
    "head_dim": ROPE, "first_k_dense_replace": 2,
}  # fmt: skip


def within(backend):
    """Flags that name the stock backend under ours."""
    kinds = ("mla_attention",) if "MLA" in backend else ("full_attention", "sliding_window")
    return [f"-ac.backend_per_kind.{kind}={backend}" for kind in kinds]


# A stock kernel that is right in the interpreter too, whose bf16 products are wrong.
EXACT_STOCK = *within("TRITON_ATTN"), "--dtype", "float16"


def gqa_server(folder, *flags, layers=({}, {}), kind=Attention, **server):
    """`layers` holds each one's further arguments."""

    def make(config):
        for index, options in enumerate(layers):
            options = {"num_heads": HEADS, "num_kv_heads": KV_HEADS, "head_size": DIM} | options
            prefix = f"model.layers.{index}.attn"
            build = options.pop("kind", kind)
            yield build(scale=DIM**-0.5, cache_config=config.cache_config, prefix=prefix, **options)

    return engine.Server(engine.resolve(folder, engine.LLAMA, *engine.FLAG, *flags), make, **server)


def mla_server(folder, *flags, heads=MLA_HEADS):
    def make(config):
        for index in range(2):
            up = ColumnParallelLinear(RANK, heads * 2 * NOPE, bias=False, prefix=f"up.{index}")
            up.weight.data.normal_(std=RANK**-0.5)
            layer = MLAAttention(
                heads, (NOPE + ROPE) ** -0.5, NOPE, ROPE, NOPE, None, RANK, up,
                cache_config=config.cache_config, prefix=f"model.layers.{index}.attn",
            )  # fmt: skip
            layer.process_weights_after_loading(*[config.model_config.dtype] * engine.OLDEST)
            yield layer

    return engine.Server(engine.resolve(folder, V2_LITE, *engine.FLAG, *flags), make)


def fill_caches(server, *size):
    """With random keys. Page 0, which padding points at, holds NaN."""
    for layer in server.allocate_caches(*size).layers:
        pages = stored(layer)
        pages.copy_(torch.randn(pages.shape))
        pages[0] = torch.nan
        if pages.element_size() == 1:
            for name, scale in SCALES.items():
                getattr(layer, name).fill_(scale)
                setattr(layer, f"{name}_float", scale)
    return server


def keep_only(server, layer):
    """Fill `layer`'s cache. The model's other layers shape that, but do not run."""
    server.layers = [layer]
    for groups in fill_caches(server, 32 << 20).groups:
        groups[:] = [group for group in groups if layer.layer_name in group.layer_names]
        for group in groups:
            group.kernel_block_size = None  # Our tables already count in the kernel's pages.


def stored(layer):
    pages = layer.kv_cache
    return pages.view(torch.float8_e4m3fn) if pages.element_size() == 1 else pages


def normal(server, *shape):
    return torch.randn(shape, device=DEVICE).to(server.config.model_config.dtype)


def gqa_inputs(server, rows):
    """As in a model, they are views of one projection's result."""
    layer = server.layers[0]
    widths = [heads * layer.head_size for heads in (layer.num_heads, *[layer.num_kv_heads] * 2)]
    return normal(server, rows, sum(widths)).split(widths, -1)


def rows_of(layer, batch, request):
    """A request's `[tokens, kv heads, row]`."""
    pages = stored(layer).double()
    pages = pages[:, None] if pages.ndim == 3 else pages
    table = batch.tables[layer.layer_name][request].long()
    return pages[table].transpose(1, 2).flatten(0, 1)[: batch.lengths[request]]


def scale_of(layer, name):
    return SCALES[name] if layer.kv_cache.element_size() == 1 else 1


def seen_by_each_row(layer, batch, tokens):
    """Each real row of q, with the cache's rows up to its own token."""
    for request, length in enumerate(batch.lengths):
        for token in range(tokens * bool(length)):
            visible = length - tokens + token + 1
            yield request * tokens + token, rows_of(layer, batch, request)[:visible]


def gqa_reference(layer, batch, q, tokens=1):
    """`q` is as the layer's kernel gets it, which may be in FP8."""
    q = q.double() * (SCALES["_q_scale"] if q.element_size() == 1 else 1)
    out, impl = torch.zeros_like(q), causal_impl(layer)
    for row, seen in seen_by_each_row(layer, batch, tokens):
        rows = seen[-(layer.sliding_window or 0) :]
        keys, values = rows.repeat_interleave(layer.num_heads // layer.num_kv_heads, 1).chunk(2, -1)
        logits = torch.einsum("hd,thd->ht", q[row], keys * scale_of(layer, "_k_scale"))
        logits *= impl.scale
        if cap := impl.logits_soft_cap:
            logits = cap * torch.tanh(logits / cap)
        if impl.sinks is not None:
            logits = torch.cat([logits, impl.sinks.double()[:, None]], 1)
        weights = logits.softmax(1)[:, : len(rows)]
        out[row] = torch.einsum("ht,thd->hd", weights, values * scale_of(layer, "_v_scale"))
    return out


def mla_reference(layer, batch, q, tokens=1):
    """In the latent space, for the absorbed `q` that the layer's kernel gets."""
    q = torch.cat(q, -1) if isinstance(q, tuple) else q
    q = q.double() * (SCALES["_q_scale"] if q.element_size() == 1 else 1)
    out = q.new_zeros(*q.shape[:2], RANK)
    for row, seen in seen_by_each_row(layer, batch, tokens):
        rows = seen[:, 0] * scale_of(layer, "_k_scale")
        out[row] = (q[row] @ rows.T * layer.scale).softmax(1) @ rows[:, :RANK]
    return out
