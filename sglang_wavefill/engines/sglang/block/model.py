"""Recognises SGLang's V4 model, and finds each piece's weights and stock sequence in it."""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from sglang.srt.layers.attention.dsv4 import compressor, indexer
from sglang.srt.models import deepseek_v4
from torch import Tensor

from sglang_wavefill.engines.common.block.layers import (
    Stock,
    connection_weights,
    joined_post_and_pre,
    linear_weights,
    model_pieces,
    require_plain_linears,
    require_unpatched,
    source_digest,
)
from sglang_wavefill.engines.sglang import compat
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.block.params import ProjectionWeights, Weights
from sglang_wavefill.ops.block.spec import (
    HEAD_DIM,
    HyperConnectionSpec,
    Linear,
    PieceSpec,
    ProjectionSpec,
    input_kind,
    query_kind,
)

POST_GAIN = 2.0
WO_A_EQUATION = "tgd,grd->tgr"
# The block replaces these methods, or relies on what they call and in which order.
WATCHED_METHODS = (
    *("forward", "apply", "hc_pre", "hc_post", "compute_q", "compute_weights", "compute_kv_score"),
    *("_forward_prepare", "_forward_prepare_multi_stream", "_project_wo_a"),
    *("_compute_q_a", "_normalize_q_lora", "_compute_q_b"),
)


class V4Layers:
    """The decoder layers that this rank holds, and the specs of their pieces.

    Raises `Unsupported` unless every layer is just as a release that we know builds it.
    """

    def __init__(self, model: Any) -> None:
        if source_digest(deepseek_v4, indexer, compressor) not in compat.V4_SOURCE_DIGESTS:
            raise Unsupported("this SGLang's V4 code is not that of a tested release")
        if type(model) is not deepseek_v4.DeepseekV4ForCausalLM:
            raise Unsupported(f"the model is a {type(model).__name__}")
        self.decoder = model.model
        self.layers = self.decoder.layers[self.decoder.start_layer : self.decoder.end_layer]
        self.attentions = [layer.self_attn for layer in self.layers]
        self.expert_configs = [layer.mlp.experts.moe_runner_config for layer in self.layers]
        for layer in self.layers:
            _require_plain(layer)
        self.specs = model_pieces(model.config, model.config.compress_ratios, self.attentions[0])
        device = self.attentions[0].attn_sink.device
        for spec in self.specs:
            for weights, _ in self.instances(spec):
                weights.expect(spec, device)  # type: ignore[arg-type]

    def instances(self, spec: PieceSpec) -> Iterator[tuple[Weights, Stock]]:
        for layer, attention in zip(self.layers, self.attentions, strict=True):
            if isinstance(spec, HyperConnectionSpec):
                yield _hyper_connection(layer, "attn", layer.input_layernorm)
                yield _hyper_connection(layer, "ffn", layer.post_attention_layernorm)
            elif has_piece(attention, spec):
                yield projection_weights(spec, attention), _stock_projection(spec, attention)


def has_piece(attention: Any, spec: ProjectionSpec) -> bool:
    ratio = attention.compress_ratio
    return spec.kind in (input_kind(ratio), query_kind(ratio), "wo_a", "wo_b")


def linears_of(attention: Any) -> dict[str, Any]:
    """Return an attention layer's linear layers, by the names that the specs give them."""
    linears = {kind: getattr(attention, kind) for kind in ("wqkv_a", "wq_b", "wo_a", "wo_b")}
    if attention.compressor:
        linears["compressor"] = attention.compressor.wkv_gate
    if attention.indexer:
        linears["indexer_compressor"] = attention.indexer.compressor.wkv_gate
        linears["indexer_weights"] = attention.indexer.weights_proj
        linears["indexer_wq_b"] = attention.indexer.wq_b
    return linears


def projection_weights(spec: ProjectionSpec, attention: Any) -> ProjectionWeights:
    weights, norm = linear_weights(spec, linears_of(attention)), attention.q_norm
    if spec.prologue == "norm":
        return weights._replace(norm_weight=norm.weight, norm_eps=norm.variance_epsilon)
    return weights._replace(freqs=attention.freqs_cis) if spec.prologue else weights


def _stock_projection(spec: ProjectionSpec, attention: Any) -> Stock:
    def product(each: Linear, x: Tensor) -> Any:
        linear = linears_of(attention)[each.name]
        if each.float32:
            return compressor.linear_bf16_fp32(x, linear.weight)
        # The linear layer's own `forward` would also run `wo_b`'s all-reduce.
        return linear.quant_method.apply(linear, x)

    def stock(x: Tensor, positions: Tensor | None = None) -> Sequence[Tensor]:
        if spec.prologue == "inverse_rope":
            rope_columns = x.view(len(x), -1, HEAD_DIM)[..., -attention.qk_rope_head_dim :]
            deepseek_v4.fused_rope_inplace(
                rope_columns, None, attention.freqs_cis, positions=positions, inverse=True
            )
            weight = attention.wo_a.weight.view(spec.groups, -1, spec.inputs)
            return [torch.einsum(WO_A_EQUATION, x.view(len(x), spec.groups, -1), weight).flatten(1)]
        x = attention.q_norm(x) if spec.prologue else x
        return [product(each, x) for each in spec.linears]

    return stock


def _hyper_connection(layer: Any, sublayer: str, norm: Any) -> tuple[Weights, Stock]:
    weights = connection_weights(layer, sublayer, norm, POST_GAIN)

    def joined(*inputs: Tensor) -> Sequence[Tensor]:
        kernels = getattr(deepseek_v4, compat.mhc_ops_getter(deepseek_v4))()
        return joined_post_and_pre(kernels.mhc_fused_post_pre, weights)(*inputs)

    def apart(*inputs: Tensor) -> Sequence[Tensor]:
        residual, mixing = layer.hc_post(*inputs), (weights.fn, weights.scale, weights.base)
        x, post, comb, normed = layer.hc_pre(residual, *mixing, norm=norm)
        return residual, post, comb, x if normed else norm(x)

    return weights, joined if layer.use_fused_mhc_post_pre else apart


def _require_plain(layer: Any) -> None:
    """Raise `Unsupported` if a decoder layer has an option or a patch that the block would skip."""
    attention = layer.self_attn
    if not compat.is_plain_v4(layer):
        raise Unsupported("its layers are V4.1's")
    if not attention.fuse_wqa_wkv:
        raise Unsupported("SGLANG_OPT_FUSE_WQA_WKV is off")
    linears = linears_of(attention)
    require_plain_linears(linears)
    norms = layer.input_layernorm, layer.post_attention_layernorm
    methods = (linear.quant_method for linear in linears.values())
    require_unpatched((layer, *norms, *attention.modules(), *methods), "sglang", WATCHED_METHODS)
