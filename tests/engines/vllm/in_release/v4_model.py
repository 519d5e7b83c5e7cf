"""vLLM's own V4 model on a CPU. Plain Torch stands in for its binaries, experts and caches."""

from collections import Counter
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from vllm.config import CUDAGraphMode, set_current_vllm_config
from vllm.forward_context import set_forward_context
from vllm.model_executor.layers.quantization import fp8
from vllm.models.deepseek_v4 import attention
from vllm.models.deepseek_v4.nvidia import model as model_module
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v4.nvidia.ops import o_proj

from sglang_wavefill.ops.block.params import HyperConnectionWeights
from sglang_wavefill.ops.block.reference import piece_reference

from . import engine
from .v4_engine import FLASH, V4

SMALL = V4 | {
    "hidden_size": 512, "q_lora_rank": 512, "o_lora_rank": 256, "num_attention_heads": 16,
    "o_groups": 2, "index_n_heads": 16, "num_hidden_layers": 3, "compress_ratios": [0, 4, 128],
    "vocab_size": 256, "quantization_config": FLASH["quantization_config"], "expert_dtype": "fp8",
}  # fmt: skip
MM = torch.mm


def widened(linear):
    scales = linear.weight_scale_inv.repeat_interleave(128, -2).repeat_interleave(128, -1)
    return linear.weight.float() * scales


class Experts(torch.nn.Module):
    def __init__(self, *_, **__):
        super().__init__()

    def forward(self, x, *_):
        return x.roll(1, 1)


class Rig:
    """`stock_calls` counts a step's stock kernels. `seen` has what its other kernels were given."""

    def __init__(self):
        self.stock_calls, self.seen = Counter(), []

    def build(self, folder, *flags):
        flags = *engine.FLAG, "--kv-cache-dtype", "fp8", "--block-size", "256", *flags
        self.config = engine.resolve(folder, SMALL, *flags)
        self.server = engine.Server(self.config, self._make, holder=lambda model: model)
        return self

    def _make(self, config):
        config.kernel_config.enable_jit_warmup = False  # It would import TileLang.
        self.model = object.__new__(model_module.DeepseekV4ForCausalLM)
        torch.nn.Module.__init__(self.model)
        self.model.config = config.model_config.hf_config
        self.model.model = model_module.DeepseekV4Model(vllm_config=config, prefix="model")
        for name, parameter in self.model.named_parameters():
            values = torch.randn(parameter.shape)
            if name.endswith("_scale_inv"):
                values = values.round().exp2() / (parameter.shape[1] * 128) ** 0.5
            elif "norm" in name or name.endswith("_scale"):
                values = 1 + values / 4
            elif parameter.ndim > 1 and parameter.element_size() > 1 and "embed" not in name:
                values /= parameter.shape[1] ** 0.5
            parameter.data.copy_(values)
        for layer in self.model.model.layers:
            layer.hc_attn_fn_broadcast = layer.hc_attn_fn
            for tensor in (layer.attn.wo_a.weight, layer.attn.wo_a.weight_scale_inv):
                tensor.data = tensor.data.unflatten(0, (2, -1))  # As DeepGEMM's set-up leaves it.
        self.before_start(self.model)
        return self.model

    def before_start(self, model):
        """A test may change the model here."""

    def step(self, rows, mode="FULL", capturing=True):
        self.stock_calls.clear()
        self.seen = []
        with (
            set_current_vllm_config(self.config),
            set_forward_context(None, self.config, cudagraph_runtime_mode=CUDAGraphMode[mode]),
            patch.object(torch.cuda, "is_current_stream_capturing", lambda: capturing),
            torch.inference_mode(),
        ):
            out = self.model(
                input_ids=torch.arange(rows) * 7, positions=torch.arange(rows) * 31 + 5
            )
        return [out, *self.seen]

    def fp8_linear(self, linear, x, bias=None):
        self.stock_calls["fp8_linear"] += 1
        return (x.float() @ widened(linear).T).bfloat16()

    def mm(self, a, b, out_dtype=None):
        self.stock_calls["float32_linear"] += 1
        return MM(a.to(out_dtype), b.to(out_dtype))

    def inverse_rope(self, o, positions, cos_sin_cache, n_groups, **_):
        cos, sin = cos_sin_cache[positions, None].chunk(2, -1)
        o = o.float()
        even, odd = o[..., -64::2].clone(), o[..., -63::2].clone()
        o[..., -64::2], o[..., -63::2] = even * cos + odd * sin, odd * cos - even * sin
        return o.bfloat16().reshape(len(o), n_groups, -1), None

    def fp8_einsum(self, equation, rows, weights, out, recipe):
        self.stock_calls["wo_a"] += 1
        linear = SimpleNamespace(weight=weights[0], weight_scale_inv=weights[1])
        out.copy_(torch.einsum(equation, rows[0].float(), widened(linear)))

    def post_and_pre(self, *arguments, norm_weight, norm_eps, **_):
        self.stock_calls["post_and_pre"] += 1
        x, residual, post, comb, fn, scale, base, rms_eps, hc_eps, _, gain, rounds = arguments
        weights = HyperConnectionWeights(
            fn, scale, base, norm_weight, rms_eps, hc_eps, norm_eps, gain, rounds
        )
        residual, post, comb, x = piece_reference(None, weights, x, residual, post.flatten(1), comb)
        return residual.bfloat16(), post.float()[..., None], comb.float(), x.bfloat16()

    def first_pre(self, x, *weights, fn_broadcast, **norm):
        self.stock_calls["post_and_pre"] -= 1
        unchanged = torch.zeros(len(x), 4), torch.eye(4)
        return self.post_and_pre(x, x[:, None].repeat(1, 4, 1), *unchanged, *weights, **norm)

    def attend(self, q, kv, positions, out):
        out.copy_(q + kv[:, None])

    def compress(self, kv_score, *_):
        self.seen.append(kv_score)

    def index_query(self, positions, q, cache, weights, *_, **__):
        self.seen += [q.flatten(1), weights]
        return q, weights

    def stand_ins(self):
        def last_post(x, residual, post, comb):
            return post.view(-1, 4, 1) * x[:, None] + comb.mT @ residual.float()

        def norms(q, kv, q_weight, kv_weight, eps):
            pairs = (q, q_weight), (kv, kv_weight)
            return [torch.nn.functional.rms_norm(x, w.shape, w, eps) for x, w in pairs]

        def linear_kernel(**_):
            return SimpleNamespace(apply_weights=self.fp8_linear, input_quant_key=lambda: None)

        yield model_module, "DeepseekV4MoE", Experts
        yield model_module, "_select_dsv4_attn_cls", lambda _: DeepseekV4FlashMLAAttention
        yield model_module, "mhc_pre_broadcast_tilelang", self.first_pre
        yield model_module, "mhc_post_tilelang", last_post
        yield model_module, "hc_head_fused_kernel_tilelang", lambda x, *_: x.sum(1).bfloat16()
        for name in [*vars(model_module)]:
            if name.startswith("mhc_fused_post_pre"):
                yield model_module, name, self.post_and_pre
        yield fp8, "init_fp8_linear_kernel", linear_kernel
        yield attention, "fused_q_kv_rmsnorm", norms
        yield attention, "fused_indexer_q_rope_quant", self.index_query
        yield attention.DeepseekCompressor, "forward", self.compress
        yield attention.SparseAttnIndexer, "forward", MagicMock()
        yield DeepseekV4FlashMLAAttention, "forward_mqa", self.attend
        yield o_proj, "fused_inv_rope_fp8_quant", self.inverse_rope
        yield o_proj, "fp8_einsum", self.fp8_einsum
        yield torch, "mm", self.mm
        yield torch.cuda, "Stream", MagicMock()
        yield torch.cuda, "stream", MagicMock()


@contextmanager
def rig_on_a_cpu():
    rig = Rig()
    with ExitStack() as stack:
        for swap in rig.stand_ins():
            stack.enter_context(patch.object(*swap))
        yield rig
