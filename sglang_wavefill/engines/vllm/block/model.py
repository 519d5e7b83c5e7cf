"""Recognises vLLM's V4 model, and finds each piece's weights and stock sequence in it."""

from collections.abc import Iterator, Sequence
from typing import Any
from unittest.mock import patch

from torch import Tensor
from vllm.models.deepseek_v4 import attention as attention_module
from vllm.models.deepseek_v4.nvidia import model as model_module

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
from sglang_wavefill.engines.vllm import compat
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.block.params import ProjectionWeights, Weights
from sglang_wavefill.ops.block.spec import (
    HyperConnectionSpec,
    PieceSpec,
    ProjectionSpec,
    as_in_vllm,
    input_kind,
)

INPUT_PROJECTIONS = ("wqkv_a", "compressor", "indexer_compressor", "indexer_weights")
"""The order in which vLLM returns them. One that a layer lacks is `None`."""
# The block replaces these methods, or relies on what they call.
WATCHED_METHODS = ("forward", "apply", "_o_proj", *compat.INPUT_PROJECTION_METHODS)


class V4Layers:
    """The decoder layers that this rank holds, and the specs of their pieces.

    Raises `Unsupported` unless every layer is just as a release that we know builds it.
    """

    def __init__(self, model: Any) -> None:
        if source_digest(model_module, attention_module) not in compat.V4_SOURCE_DIGESTS:
            raise Unsupported("this vLLM's V4 code is not that of a tested release")
        if type(model) is not model_module.DeepseekV4ForCausalLM:
            raise Unsupported(f"the model is a {type(model).__name__}")
        decoder = model.model
        self.layers = decoder.layers[decoder.start_layer : decoder.end_layer]
        self.attentions = [layer.attn for layer in self.layers]
        self.device = self.attentions[0].attn_sink.device
        for layer in self.layers:
            if compat.shards_its_rows(layer):
                raise Unsupported("sequence parallelism is not served")
            linears = linears_of(layer.attn)
            require_plain_linears(linears)
            methods = (linear.quant_method for linear in linears.values())
            parts = layer, layer.attn, *linears.values(), *methods
            require_unpatched(parts, "vllm", WATCHED_METHODS)
        pieces = model_pieces(model.config, compat.layer_ratios(model.config), self.attentions[0])
        self.specs = as_in_vllm(pieces)

    def instances(self, spec: PieceSpec) -> Iterator[tuple[Weights, Stock]]:
        for layer, attention in zip(self.layers, self.attentions, strict=True):
            if isinstance(spec, HyperConnectionSpec):
                yield from (_hyper_connection(layer, sublayer) for sublayer in ("attn", "ffn"))
            elif has_piece(attention, spec):
                yield projection_weights(spec, attention), _stock_projection(spec, attention)


def reads_the_input(attention: Any, spec: ProjectionSpec) -> bool:
    return spec.kind == input_kind(compat.ratio_of(attention))


def has_piece(attention: Any, spec: ProjectionSpec) -> bool:
    launched_alone = linears_of(attention).keys() - INPUT_PROJECTIONS
    return reads_the_input(attention, spec) or spec.kind in launched_alone


def linears_of(attention: Any) -> dict[str, Any]:
    """Return an attention layer's linear layers, by the names that the specs give them."""
    linears = {name: getattr(attention, name) for name in ("wq_b", "wo_a", "wo_b")}
    linears["wqkv_a"] = attention.fused_wqa_wkv
    if attention.compressor:
        linears["compressor"] = attention.compressor.fused_wkv_wgate
    if attention.indexer:
        linears["indexer_compressor"] = attention.indexer.compressor.fused_wkv_wgate
        linears["indexer_weights"] = attention.indexer.weights_proj
        linears["indexer_wq_b"] = attention.indexer.wq_b
    return linears


def projection_weights(spec: ProjectionSpec, attention: Any) -> ProjectionWeights:
    weights = linear_weights(spec, linears_of(attention))
    return ProjectionWeights(
        tuple(map(_as_matrix, weights.matrices)),
        tuple(map(_as_matrix, weights.scales)),
        freqs=attention.rotary_emb.cos_sin_cache if spec.prologue else None,
    )


def _as_matrix(tensor: Any) -> Any:
    """Join the groups of `wo_a`'s weights or scales, where that takes no copy."""
    grouped = tensor is not None and tensor.ndim == 3 and tensor.is_contiguous()
    return tensor.flatten(0, 1) if grouped else tensor


def _stock_projection(spec: ProjectionSpec, attention: Any) -> Stock:
    def stock(x: Tensor, positions: Tensor | None = None) -> Sequence[Tensor]:
        if reads_the_input(attention, spec):
            products = getattr(attention, compat.input_projections_method(attention))(x)
            return [products[INPUT_PROJECTIONS.index(each.name)] for each in spec.linears]
        if spec.prologue:
            with patch.object(attention.wo_b, "forward", lambda product: product):
                return [attention._o_proj(x.unflatten(1, (attention.n_local_heads, -1)), positions)]
        # The linear layer's own `forward` would also run `wo_b`'s all-reduce.
        linear = linears_of(attention)[spec.kind]
        return [linear.quant_method.apply(linear, x)]

    return stock


def _hyper_connection(layer: Any, sublayer: str) -> tuple[Weights, Stock]:
    norm = getattr(layer, f"{sublayer}_norm")
    weights = connection_weights(layer, sublayer, norm, layer.hc_post_alpha)
    return weights, joined_post_and_pre(model_module.mhc_fused_post_pre_tilelang, weights)
