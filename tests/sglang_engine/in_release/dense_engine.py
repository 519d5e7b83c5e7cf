"""A dense model's runner, pools and batches, from the engine's own classes, on a CPU."""

import torch

from . import engine

# isort: split
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit

from sglang_wavefill.engines.sglang.plugin import MARK

SLOTS, CONTEXT, REQUESTS = 1_024, 256, 4
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
COMMON = {"page_size": 1, "device": "cpu", "enable_memory_saver": False}


def mha_pool(dtype=torch.float16, kv_heads=2):
    shape = {"head_num": kv_heads, "head_dim": 64, "layer_num": 2}
    return MHATokenToKVPool(size=SLOTS, dtype=dtype, enable_alt_stream=False, **shape, **COMMON)


def mla_pool(dtype=torch.float16):
    shape = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "layer_num": 1}
    return MLATokenToKVPool(size=SLOTS, dtype=dtype, **shape, **COMMON)


def window_pool():
    """Layer 0 is in the full pool and layer 1 in the window pool, whose slots are in reverse."""
    pool = SWAKVPool(
        size=SLOTS, size_swa=SLOTS, dtype=torch.float16, head_num=2, head_dim=64,
        swa_attention_layer_ids=[1], full_attention_layer_ids=[0], **COMMON,
    )  # fmt: skip
    pool.register_mapping(torch.tensor([0, *range(SLOTS, 0, -1), -1]))
    return pool


def hybrid_pool():
    """Only layer 3 has keys. The others are linear."""
    return HybridLinearKVPool(
        size=SLOTS, dtype=torch.float16, head_num=2, head_dim=64,
        full_attention_layer_ids=[3], mamba_pool=None, **COMMON,
    )  # fmt: skip


def gqa_layer(layer_id=0, heads=4, kv_heads=2, **options):
    return RadixAttention(heads, 64, 0.125, num_kv_heads=kv_heads, layer_id=layer_id, **options)


def mla_layers(heads=4):
    """The absorbed form that decodes, and the other one, as DeepSeek's models have them."""
    return [
        RadixAttention(heads, 576, 0.05, num_kv_heads=1, layer_id=0, v_head_dim=512),
        RadixAttention(heads, 192, 0.05, num_kv_heads=heads, layer_id=0, v_head_dim=128),
    ]


def flag(runner, layers):
    """What the flag and the model loader would have left on the kit's runner."""
    setattr(runner.server_args, MARK, True)
    runner.model = torch.nn.Sequential(*layers)
    return runner


def make_runner(layers=None, pool=None):
    case = kit.DenseAttentionCase(
        "wavefill", "triton", engine.ForwardMode.DECODE, 4, 2, 1, (1,) * REQUESTS
    )
    config = kit.TinyModelConfig(
        num_heads=4, num_kv_heads=2, head_dim=64, hidden_size=256, context_len=CONTEXT
    )
    runner = kit.MockModelRunner(
        case=case, model_config=config, dtype=torch.float16, device="cpu",
        max_context_len=CONTEXT, head_dim=64,
    )  # fmt: skip
    table = runner.req_to_token_pool.req_to_token
    table.zero_()
    table[1:4] = 1 + torch.randperm(SLOTS - 1)[: 3 * CONTEXT].view(3, CONTEXT)
    runner.pool_for_us = pool
    return flag(runner, [gqa_layer()] if layers is None else layers)


def build(runner):
    """The kit's runner is too bare for stock to start on other pools, so they go in after it."""
    wrapped = engine.ATTENTION_BACKENDS["triton"]
    name, stock_factory = wrapped.args

    def stock_then_pool(runner):
        stock = stock_factory(runner)
        if runner.pool_for_us is not None:
            runner.token_to_kv_pool = stock.token_to_kv_pool = runner.pool_for_us
        return stock

    kits_pool = runner.token_to_kv_pool
    try:
        return wrapped.func(name, stock_then_pool, runner)
    finally:
        runner.token_to_kv_pool = kits_pool


def decode_batch(runner, lengths, padding=0):
    """Requests 1, 2, ... of the table, then rows padded as the graph runner pads them."""
    batch = engine.forward_batch()
    batch.req_pool_indices = torch.tensor([*range(1, len(lengths) + 1), *[0] * padding])
    batch.seq_lens = torch.tensor([*lengths, *[1] * padding])
    batch.batch_size, batch.seq_lens_sum = len(batch.seq_lens), int(batch.seq_lens.sum())
    table = runner.req_to_token_pool.req_to_token
    batch.out_cache_loc = table[batch.req_pool_indices, batch.seq_lens - 1].long()
    return batch
