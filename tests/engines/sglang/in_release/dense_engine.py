"""A dense model's runner, pools and batches, from the engine's own classes, on a CPU."""

import sys
from importlib import import_module
from unittest.mock import MagicMock

import torch

from . import engine

# isort: split
from sglang.srt.layers.radix_attention import RadixAttention
from sglang.srt.mem_cache.memory_pool import HybridLinearKVPool, MHATokenToKVPool, MLATokenToKVPool
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.model_executor.forward_batch_info import ForwardBatch
from sglang.srt.runtime_context import get_context
from sglang.srt.speculative.eagle_info import EagleVerifyInput
from sglang.srt.speculative.spec_info import SpeculativeAlgorithm
from sglang.test.kits.attention_unittest.attention_methods import dense_attention as kit

from sglang_wavefill.engines.sglang.flag import MARK

SLOTS, CONTEXT, REQUESTS = 1_024, 256, 4
LENGTHS = (200, 1, 37)
LLAMA = {"architectures": ["LlamaForCausalLM"], "model_type": "llama"}
COMMON = {"page_size": 1, "device": "cpu", "enable_memory_saver": False}
STOCK_MODULES = {
    "FlashAttentionBackend": "flashattention",
    "FlashInferAttnBackend": "flashinfer",
    "FlashInferMLAAttnBackend": "flashinfer_mla",
    "FlashMLABackend": "flashmla",
}


def stock_class(name, patch):
    """Imports a stock backend's class, with mocks for the GPU libraries that are not here."""
    libraries = ["sgl_fa3", "sgl_kernel", "sgl_kernel.flash_attn", "sgl_kernel.flash_mla"]
    for library in (*libraries, "flash_mla", "flash_mla.flash_mla_interface"):
        patch.setitem(sys.modules, library, MagicMock())
    module = import_module(f"sglang.srt.layers.attention.{STOCK_MODULES[name]}_backend")
    return getattr(module, name)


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


def hybrid_pool(dtype=torch.float16, kv_heads=2, dim=64):
    """Only layer 3 has keys. The others are linear."""
    return HybridLinearKVPool(
        size=SLOTS, dtype=dtype, head_num=kv_heads, head_dim=dim,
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


def speculating(runner, drafts, algorithm="EAGLE", topk=1, **others):
    """After the kit's runner is made, since that publishes the arguments anew."""
    runner.spec_algorithm = SpeculativeAlgorithm[algorithm]
    get_context().override(
        "wavefill tests", speculative_algorithm=algorithm, speculative_eagle_topk=topk,
        speculative_num_draft_tokens=drafts, **others,
    )  # fmt: skip
    return runner


def verify_batch(runner, lengths, drafts, padding=0):
    """`lengths` count the drafts, and the engine's do not."""
    batch = decode_batch(runner, [length - drafts for length in lengths], padding)
    batch.forward_mode = engine.ForwardMode.TARGET_VERIFY
    batch.spec_info = EagleVerifyInput.create_idle_input(1, drafts - 1, drafts, "cpu")
    table = runner.req_to_token_pool.req_to_token
    positions = batch.seq_lens[:, None] + torch.arange(drafts)
    batch.out_cache_loc = table[batch.req_pool_indices[:, None], positions].flatten().long()
    return batch


def whole(batch):
    """Stock reads more of a batch than we do."""
    ids = torch.zeros_like(batch.out_cache_loc)
    return ForwardBatch(**vars(batch), input_ids=ids, positions=ids, seq_lens_cpu=batch.seq_lens)


class History:
    """Every token's key and value, of which the pool is given all but each request's newest."""

    def __init__(self, runner, layer, lengths=LENGTHS, tokens=1):
        self.layer, self.lengths, self.tokens, pool = layer, lengths, tokens, runner.pool_for_us
        size = len(lengths), max(lengths), layer.tp_k_head_num, layer.qk_head_dim
        self.k = torch.randn(size).half()
        self.v = self.k[..., :512] if layer.qk_head_dim == 576 else torch.randn(size).half()
        self.table = runner.req_to_token_pool.req_to_token[1:].long()
        if hasattr(pool, "swa_kv_pool") and pool.layers_mapping[layer.layer_id][1]:
            self.table = pool.full_to_swa_index_mapping[self.table]
        self.caches = pool.get_key_buffer(layer.layer_id), pool.get_value_buffer(layer.layer_id)
        self.scales = float(layer.k_scale or 1), float(layer.v_scale or 1)
        self.store()

    def store(self):
        for cache in self.caches:
            cache.view(torch.uint8).fill_(0xFF)
        for cache, rows, scale in zip(self.caches, (self.k, self.v), self.scales, strict=True):
            for request, length in enumerate(self.lengths):
                older = request, slice(length - self.tokens)
                narrowed = (rows[older] / scale).to(cache.dtype)
                cache.view(torch.uint8)[self.table[older]] = narrowed.view(torch.uint8)

    def newest(self):
        """The request and the position of each row of the step."""
        back = range(self.tokens, 0, -1)
        return [(request, end - b) for request, end in enumerate(self.lengths) for b in back]

    def inputs(self, padding=0):
        newest = tuple(torch.tensor(self.newest()).T)
        self.q = torch.randn(len(newest[0]), self.layer.tp_q_head_num, self.k.shape[-1]).half()
        rows = self.q, self.k[newest], self.v[newest]
        return [torch.cat([x, x.new_full((padding, *x.shape[1:]), torch.nan)]) for x in rows]

    def attention(self, keys=None, sinks=None):
        """Over the last `keys` tokens up to each row's own."""
        group, cap, results = self.q.shape[1] // self.k.shape[2], self.layer.logit_cap, []
        for q, (request, position) in zip(self.q, self.newest(), strict=True):
            rows, length = (self.k[request], self.v[request]), position + 1
            k, v = (
                (x[:length][-(keys or length) :] / s).to(self.caches[0].dtype).double() * s
                for x, s in zip(rows, self.scales, strict=True)
            )
            k, v = k.repeat_interleave(group, 1), v.repeat_interleave(group, 1)
            logits = torch.einsum("hd,thd->ht", q.double(), k) * self.layer.scaling
            weights = (cap * (logits / cap).tanh() if cap else logits).exp()
            total = weights.sum(1) + (0 if sinks is None else sinks.double().exp())
            results.append(torch.einsum("ht,thd->hd", weights, v) / total[:, None])
        return torch.stack(results).flatten(1)
