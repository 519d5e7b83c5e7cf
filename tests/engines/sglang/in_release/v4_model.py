"""The engine's own V4 model on a CPU, on the paths that it takes on an H100.

Only the GPU binaries beneath its methods, the experts, attention and the logits are replaced.
"""

import os
import zlib
from collections import Counter
from contextlib import ExitStack, contextmanager, nullcontext
from functools import wraps
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from . import engine

# isort: split
from sglang.kernels.ops.layernorm import mhc, mhc_head
from sglang.srt import runtime_context
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import parallel_state
from sglang.srt.layers import deep_gemm_wrapper, layernorm
from sglang.srt.layers.attention.dsv4 import compressor, indexer
from sglang.srt.layers.moe.moe_runner.base import MoeRunnerConfig
from sglang.srt.layers.quantization import fp8, fp8_utils
from sglang.srt.model_executor.forward_batch_info import ForwardBatch, ForwardMode
from sglang.srt.model_executor.forward_context import ForwardContext, forward_context
from sglang.srt.model_executor.runner_utils.capture_mode import model_capture_mode
from sglang.srt.model_loader.utils import set_default_torch_dtype
from sglang.srt.models import deepseek_v2, deepseek_v4

SMALL = {
    "hidden_size": 512,
    "num_attention_heads": 8,
    "o_groups": 1,
    "o_lora_rank": 512,
    "q_lora_rank": 512,
    "index_n_heads": 16,
    "compress_ratios": [4, 128],
    "vocab_size": 128,
    "max_position_embeddings": 4096,
}
ROPE_DIM, BLOCK, FP8_MAX, FP8_WEIGHT_STD = 64, 128, 448, 64


def inverse_rms(x, eps):
    return (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()


def rmsnorm(x, weight, eps):
    return (x.float() * inverse_rms(x, eps) * weight.float()).to(x.dtype)


def block_fp8_linear(
    input, weight, block_size, weight_scale, input_scale=None, bias=None, act_scale_ue8m0=False
):
    assert list(block_size) == [BLOCK, BLOCK] and input_scale is None and bias is None
    groups = input.view(len(input), -1, BLOCK).float()
    scales = groups.abs().amax(-1, keepdim=True).clamp(min=1e-10) / FP8_MAX
    if act_scale_ue8m0:  # From 0.5.22, the checkpoint's `scale_fmt` asks for this on an H100 too.
        scales = scales.log2().ceil().exp2()
    groups = (groups / scales).clamp(-FP8_MAX, FP8_MAX).to(torch.float8_e4m3fn).float()
    sums = torch.einsum("tgk,ngk->tgn", groups, weight.float().unflatten(1, (-1, BLOCK)))
    return (sums * scales * weight_scale.repeat_interleave(BLOCK, 0).T).sum(1).bfloat16()


def linear_bf16_fp32(x, weight):
    total = torch.zeros(len(x), len(weight), dtype=torch.float32)
    for left, right in zip(x.float().split(16, 1), weight.float().split(16, 1), strict=True):
        total += left @ right.T
    return total


def fused_rope_inplace(q, k, freqs_cis, positions, inverse=False):
    assert k is None
    turns = freqs_cis[positions, None]
    pairs = torch.complex(q[..., 0::2].float(), q[..., 1::2].float())
    q.copy_(torch.view_as_real(pairs * (turns.conj() if inverse else turns)).flatten(-2))


def fused_q_norm_rope(q_input, q_output, eps, freqs_cis, positions):
    q_output.copy_(q_input.float() * inverse_rms(q_input, eps))
    fused_rope_inplace(q_output[..., -ROPE_DIM:], None, freqs_cis, positions)


def indexer_query(q, weight, weight_scale, freqs_cis, positions):
    """The real one also mixes the query's columns and rounds it to FP8, which is not smooth."""
    q = q.float()
    fused_rope_inplace(q[..., -ROPE_DIM:], None, freqs_cis, positions)
    return q, weight.float()[..., None] * weight_scale


def mixes_of(residual, fn, eps):
    flat = residual.flatten(1).float()
    return flat @ fn.T * inverse_rms(flat, eps)


def mhc_pre(
    residual, fn, hc_scale, hc_base, rms_eps, hc_pre_eps, hc_sinkhorn_eps, hc_post_mult_value,
    sinkhorn_repeat, *, norm_weight, norm_eps,
):  # fmt: skip
    streams = residual.shape[1]
    sizes = [streams, streams, streams**2]
    mixes = mixes_of(residual, fn, rms_eps) * hc_scale.repeat_interleave(torch.tensor(sizes))
    pre, post, comb = (mixes + hc_base).split(sizes, 1)
    comb = comb.unflatten(1, (streams, streams)).softmax(2) + hc_sinkhorn_eps
    for axis in [1, *[2, 1] * (sinkhorn_repeat - 1)]:
        comb = comb / (comb.sum(axis, keepdim=True) + hc_sinkhorn_eps)
    x = ((pre.sigmoid() + hc_pre_eps)[..., None] * residual).sum(1)
    # The kernel sums the squares before it rounds.
    x = x.bfloat16() * inverse_rms(x, norm_eps) * norm_weight
    return post.sigmoid()[..., None] * hc_post_mult_value, comb, x.bfloat16()


def mhc_post(x, residual, post, comb):
    return (post.view(len(x), -1, 1) * x[:, None] + comb.mT @ residual.float()).bfloat16()


def mhc_fused_post_pre(x, residual, post, comb, *args, **options):
    residual = mhc_post(x, residual, post, comb)
    return residual, *mhc_pre(residual, *args, **options)


def fused_hc_head(x, hc_fn, hc_scale, hc_base, norm_eps, hc_eps):
    pre = (mixes_of(x, hc_fn, norm_eps) * hc_scale + hc_base).sigmoid() + hc_eps
    return (pre[..., None] * x).sum(1).to(x.dtype)


BINARIES = (
    (fp8_utils, "deepgemm_w8a8_block_fp8_linear_with_fallback", block_fp8_linear),
    (layernorm, "rmsnorm", rmsnorm),
    (compressor, "linear_bf16_fp32", linear_bf16_fp32),
    (indexer, "fused_q_indexer_rope_hadamard_quant", indexer_query),
    (deepseek_v4, "fused_rope_inplace", fused_rope_inplace),
    (deepseek_v4, "fused_q_norm_rope", fused_q_norm_rope),
    (mhc, "mhc_pre", mhc_pre),
    (mhc, "mhc_post", mhc_post),
    (mhc, "mhc_fused_post_pre", mhc_fused_post_pre),
    (mhc_head, "fused_hc_head", fused_hc_head),
)


class Stream:
    """Work runs at once. `follows` holds what a GPU would have to finish before this stream's."""

    def __init__(self, *_, **__):
        self.follows = frozenset()

    def record_event(self):
        return self.follows

    def wait_event(self, event):
        self.follows |= event

    def wait_stream(self, other):
        self.follows |= other.follows


class Experts(torch.nn.Module):
    tp_size = 1

    def __init__(self, **_):
        super().__init__()
        self.experts, self.in_place = SimpleNamespace(moe_runner_config=MoeRunnerConfig()), []

    def forward(self, x, *_, **__):
        self.in_place.append(self.experts.moe_runner_config.inplace)
        return x.roll(1, -1).tanh()


class Backend(indexer.C4IndexerBackendMixin):
    """Attention and its pool, for one step. Each row's result depends on all of its inputs."""

    forward_metadata = None

    def __init__(self):
        self.token_to_kv_pool, self.seen = self, {}

    def record(self, layer_id, **tensors):
        self.seen |= {f"{layer_id}.{name}": tensor.clone() for name, tensor in tensors.items()}

    def get_swa_out_cache_loc(self, forward_batch):
        return forward_batch.out_cache_loc

    def set_swa_key_buffer_radix_fused_norm_rope(self, layer_id, kv, **_):
        self.record(layer_id, kv=kv)

    def forward_core_compressor(self, x, forward_batch, layer_id, compressor):
        self.record(layer_id, kv_score=compressor.compute_kv_score(x, forward_batch))

    def forward_indexer_compressor(self, x, forward_batch, layer_id, compressor):
        self.record(layer_id, index_kv_score=compressor.compute_kv_score(x, forward_batch))

    def forward_c4_indexer(
        self, x, q_lora, forward_batch, c4_indexer, alt_streams, enable_multi_stream, q_lora_ready,
        skip_compressor,
    ):  # fmt: skip
        inputs = x, q_lora, c4_indexer, forward_batch.positions, forward_batch
        if enable_multi_stream:
            q, weights = self._forward_prepare_multi_stream(*inputs, alt_streams, q_lora_ready)
        else:
            q, weights = self._forward_prepare_normal(*inputs, skip_compressor)
        # With their scale, the weights would be too small to show in the result.
        self.record(c4_indexer.layer_id, index_q=q, index_weights=weights / c4_indexer.weight_scale)

    def forward(self, q, layer, **_):
        self.record(layer.layer_id, q=q)
        prefix, width = f"{layer.layer_id}.", q[0].numel()
        inputs = [x.flatten(1) for name, x in sorted(self.seen.items()) if name.startswith(prefix)]
        terms = [x.float()[:, torch.arange(width) % x.shape[1]] for x in inputs]
        return (sum(terms) / len(terms) ** 0.5).view_as(q).to(q.dtype)


class Rig:
    def __init__(self):
        self.stock_calls, self.used_side_streams, self.streams = Counter(), False, [Stream()]

    @torch.no_grad()
    def step(self, rows, mode="DECODE", capturing=True):
        """Returns `output`, and what attention was given under names such as `0.q`."""
        self.stock_calls, self.used_side_streams = Counter(), False
        input_ids = torch.randint(self.config.vocab_size, (rows,), generator=seeded("tokens"))
        limit = self.config.max_position_embeddings
        positions = torch.randint(limit, (rows,), generator=seeded("positions"))
        batch = ForwardBatch(
            forward_mode=ForwardMode[mode],
            batch_size=rows,
            input_ids=input_ids,
            positions=positions,
            req_pool_indices=torch.arange(rows),
            out_cache_loc=torch.arange(rows),
            seq_lens=positions + 1,
            seq_lens_sum=int(positions.sum()) + rows,
        )
        backend = Backend()
        capture = model_capture_mode() if capturing else nullcontext()
        with capture, forward_context(ForwardContext(attn_backend=backend)):
            output = self.model.forward(input_ids, positions, batch)
        return backend.seen | {"output": output}

    def counted(self, function):
        @wraps(function)
        def call(*args, **options):
            self.stock_calls[function.__name__] += 1
            return function(*args, **options)

        return call

    @contextmanager
    def on_stream(self, stream):
        self.used_side_streams |= stream is not self.streams[0]
        self.streams.append(stream)
        try:
            yield
        finally:
            self.streams.pop()


@contextmanager
def built_model(folder, *flags, **overrides):
    rig, config = Rig(), engine.V4_CONFIG | SMALL | overrides
    config["num_hidden_layers"] = len(config["compress_ratios"])
    with ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, SGLANG_OPT_FP8_WO_A_GEMM="0"))
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        start_afresh(stack, patch)
        flags = "--attention-backend", "wavefill", *flags
        rig.server_args = engine.server_args(folder, *flags, config=config)
        runtime_context.publish(rig.server_args, role="scheduler")
        rig.config = ModelConfig.from_server_args(rig.server_args).hf_config
        be_the_only_rank(stack, patch)
        be_an_h100(stack, patch, rig)
        rig.model = load(rig.config)
        yield rig


def start_afresh(stack, patch):
    parallel = runtime_context.ParallelContext()
    patch.setattr(runtime_context, "_PARALLEL", parallel)
    patch.setattr(runtime_context, "_CONTEXT", runtime_context.RuntimeContext(parallel))
    stack.enter_context(mock.patch.dict(vars(deepseek_v4.get_attn_tp_context())))
    # This cache would keep the binaries of whoever asked first.
    mhc_ops = getattr(deepseek_v4, "get_mhc_ops", None) or deepseek_v4._get_mhc_ops
    mhc_ops.cache_clear()
    stack.callback(mhc_ops.cache_clear)


def be_the_only_rank(stack, patch):
    group = SimpleNamespace(world_size=1, rank_in_group=0, is_first_rank=True, is_last_rank=True)
    group.all_reduce = lambda x: x
    layout = {"attn_dp_size": 1, "attn_dp_rank": 0}
    for name in ("tp", "pp", "attn_tp", "attn_cp", "moe_tp", "moe_ep", "moe_dp"):
        layout |= {f"{name}_size": 1, f"{name}_rank": 0, f"{name}_group": group}
        patch.setattr(parallel_state, f"_{name.upper()}", group, raising=False)
    stack.enter_context(runtime_context.get_parallel().override(**layout))


def be_an_h100(stack, patch, rig):
    for module, name, function in BINARIES:
        # The engine imports RMSNorm's binary only where there is a GPU.
        patch.setattr(module, name, rig.counted(function), raising=function is not rmsnorm)
    patch.setattr(torch.cuda, "Stream", Stream)
    patch.setattr(torch.cuda, "stream", rig.on_stream)
    patch.setattr(torch.cuda, "current_stream", lambda *_: rig.streams[-1])
    patch.setattr(deepseek_v4, "_is_cuda", True)
    patch.setattr(deepseek_v4, "_FP8_WO_A_GEMM", False)
    if hasattr(deepseek_v4, "DeepseekV4CudaDecoderLayer"):
        patch.setattr(deepseek_v4, "DeepseekV4DecoderLayer", deepseek_v4.DeepseekV4CudaDecoderLayer)
    if hasattr(runtime_context, "override_platform"):
        stack.enter_context(runtime_context.override_platform(is_sm90=True))


@torch.no_grad()
def load(config):
    with pytest.MonkeyPatch.context() as patch, set_default_torch_dtype(torch.bfloat16):
        patch.setattr(torch, "get_device_module", lambda *_: torch.cuda)
        patch.setattr(deep_gemm_wrapper, "ENABLE_JIT_DEEPGEMM", True)
        patch.setattr(deepseek_v2, "DeepseekV2MoE", Experts)
        patch.setattr(deepseek_v4, "LogitsProcessor", lambda _: lambda _ids, x, *_, **__: x)
        patch.setattr(deepseek_v4, "get_rope_wrapper", lambda **_: None)  # Only NPUs read it.
        quantization = fp8.Fp8Config.from_config(config.quantization_config)
        model = deepseek_v4.DeepseekV4ForCausalLM(config, quantization).eval()
    seed(model)
    model.post_load_weights()
    for module in model.modules():
        if isinstance(module, layernorm.RMSNorm):
            module._forward_method = module.forward_cuda
        if isinstance(getattr(module, "quant_method", None), fp8.Fp8LinearMethod):
            module.quant_method.process_weights_after_loading(module)
    return model


def seeded(name):
    return torch.Generator().manual_seed(zlib.crc32(name.encode()))


def seed(model):
    """Each matrix roughly keeps its input's variance, and no gain or scale is 1."""
    parameters = dict(model.named_parameters())
    for name, parameter in parameters.items():
        values = torch.randn(parameter.shape, generator=seeded(name))
        if name.endswith("_scale_inv"):
            fan_in = parameters[name.removesuffix("_scale_inv")].shape[-1]
            values = ((0.5 * values).exp() / (FP8_WEIGHT_STD * fan_in**0.5)).log2().round().exp2()
        elif parameter.element_size() == 1:
            values = (values * FP8_WEIGHT_STD).clamp(-FP8_MAX, FP8_MAX)
        elif "norm" in name or name.endswith("_scale"):
            values = 0.7 * (0.4 * values).exp()
        elif parameter.ndim > 1 and "embed" not in name:
            values /= parameter.shape[-1] ** 0.5
        parameter.copy_(values)
