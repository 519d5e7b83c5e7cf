"""Extends vLLM's dense backends and layers with our kernel, for steps that only decode or verify.

vLLM has stored the new tokens by then, so the cache is only read.
"""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.model_executor.layers.attention import Attention, MLAAttention
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.model_executor.layers.mamba.abstract import MambaBase
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImplBase, AttentionType

from sglang_wavefill.engines.common.dense import build_decoder, require_half, served_spec
from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import extended
from sglang_wavefill.engines.common.report import PlanLog
from sglang_wavefill.engines.vllm.compat import sliding_window
from sglang_wavefill.engines.vllm.support import (
    VARYING_DRAFTS,
    dense_tokens,
    drafts_are_prefill,
    is_fp8,
    require_dense_mode,
    require_lists_to_fit,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.arguments import MAX_LOGIT_CAP, Scale
from sglang_wavefill.ops.dense.decoder import DenseDecoder, DenseMetadata
from sglang_wavefill.ops.dense.params import FP8S, KernelKey, latent_and_rope
from sglang_wavefill.ops.dense.selftest import check_page_packing
from sglang_wavefill.ops.dense.spec import index_list_bytes
from sglang_wavefill.settings import Settings

from .dense_metadata import (
    MetadataBuilder,
    as_pages,
    is_uniform,
    largest_graphed_batch,
)
from .installed import InstalledBackend

TRITON = ("TritonAttentionBackend", "TritonMLABackend")
# These are names, because importing the classes loads their libraries. Their subclasses are left
# out, because they have other layouts.
EXTENDED = (
    *(*TRITON, "FlashAttentionBackend", "FlashInferBackend"),
    *("FlashAttnMLABackend", "FlashMLABackend"),
)
CACHELESS = (AttentionType.ENCODER, AttentionType.ENCODER_ONLY)


class WavefillBackend:
    """A mixin that makes a stock backend class use `WavefillBuilder`."""

    @classmethod
    def get_builder_cls(cls) -> type:
        return extended(super().get_builder_cls(), WavefillBuilder)  # type: ignore[misc]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False


class WavefillBuilder:
    """A mixin that tells our `MetadataBuilder` of each step that stock's builder sees.

    Stock's metadata is still built at every step, so any call can be left to stock.
    """

    _has_built = False

    def __init__(self, spec: Any, names: list[str], config: Any, *rest: Any, **options: Any):
        super().__init__(spec, names, config, *rest, **options)  # type: ignore[call-arg]
        # Either would change the table or the lengths without a new `build`.
        self.supports_update_block_table = self.supports_draft_decode_metadata_update = False
        layers = [config.compilation_config.static_forward_context[name] for name in names]
        decoder, log, _ = layers[0].impl.shared
        self._tokens = decoder.specs[0].tokens
        self._metadata_builder = MetadataBuilder(decoder, log, layers, spec.block_size, config)
        for layer in layers:
            layer.impl.metadata_builder = self._metadata_builder

    @classmethod
    def get_cudagraph_support(cls, vllm_config: Any, *args: Any, **options: Any) -> Any:
        """Return stock's support for CUDA graphs, limited to batches that only decode or verify.

        A graph for mixed batches would freeze the choice between us and stock.
        """
        stock = super().get_cudagraph_support(vllm_config, *args, **options)  # type: ignore[misc]
        ours = AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE
        if vllm_config.speculative_config:
            ours = AttentionCGSupport.UNIFORM_BATCH
        return min(stock, ours, key=lambda it: it.value)

    def build(
        self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False,
        **options: Any,
    ) -> Any:  # fmt: skip
        build = super().build  # type: ignore[misc]
        stock = partial(build, common_prefix_len, common_attn_metadata, **options)
        # FlashAttention reads the model's windows in its first build, unless that is a fast one.
        if not self._has_built:
            self._has_built = True
            stock(fast_build=fast_build)
        # A fast build leaves out the schedule that only stock's kernel would read.
        is_ours = is_uniform(common_attn_metadata, self._tokens)
        metadata = stock(fast_build=fast_build or is_ours)
        self._metadata_builder.begin(common_attn_metadata if is_ours else None, metadata)
        return metadata


class SharedState(NamedTuple):
    """The objects that all of a model's layers share."""

    decoder: DenseDecoder
    log: PlanLog
    settings: Settings


class WavefillImpl(AttentionImplBase):  # type: ignore[misc]
    """What the GQA and MLA mixins for a layer's attention implementation have in common."""

    key: KernelKey
    shared: SharedState
    metadata_builder: MetadataBuilder | None = None
    """`WavefillBuilder` sets it, after the pass in which vLLM profiles its memory."""
    reached = False

    def _attend_if_ours(
        self, metadata: Any, attend: Callable[[DenseMetadata], Tensor]
    ) -> Tensor | None:
        """Call `attend` on the step's metadata, or return `None` if stock must run the step."""
        try:
            if self.metadata_builder and (step := self.metadata_builder.find(self, metadata)):
                self.reached = True
                return attend(step)
        except Unsupported as error:
            fall_back(f"a decode call cannot be served: {error}", self.shared.settings)
        return None

    def _queries(self, step: DenseMetadata, q: Tensor) -> Tensor:
        """Drop the padding rows, and widen a q that vLLM narrowed to FP8 for a stock kernel."""
        return q[: step.plan.batch * self.key.spec.tokens].to(self.key.dtype)

    def _scales(self, layer: Any, q: Tensor, v_scale: Tensor) -> tuple[Scale, Scale]:
        """Return the factors on keys and values. That on keys includes the scale of an FP8 q."""
        if not self.key.spec.fp8:
            return 1.0, 1.0
        return layer._k_scale * layer._q_scale if q.dtype in FP8S else layer._k_scale, v_scale


class WavefillGqa(WavefillImpl):
    def forward(
        self, layer: Any, query: Tensor, key: Tensor, value: Tensor, kv_cache: Tensor,
        attn_metadata: Any, output: Tensor, *rest: Any, **options: Any,
    ) -> Any:  # fmt: skip
        def attend(step: DenseMetadata) -> Tensor:
            if any(each is not None for each in (*rest, *options.values())):
                raise Unsupported("vLLM asks it to quantise its result")
            q, dim = self._queries(step, query), self.key.spec.dim
            pages = as_pages(kv_cache, self.key.cache_dtype)
            k_scale, v_scale = self._scales(layer, query, layer._v_scale)
            return self.shared.decoder.run(
                step, q, pages[..., :dim], pages[..., dim:], sm_scale=self.scale,
                logit_cap=self.logits_soft_cap or 0.0, sinks=self.sinks,
                k_scale=k_scale, v_scale=v_scale, out=output[: len(q)],
            )  # fmt: skip

        if self._attend_if_ours(attn_metadata, attend) is not None:
            return output
        stock = super().forward
        return stock(layer, query, key, value, kv_cache, attn_metadata, output, *rest, **options)


class WavefillMla(WavefillImpl):
    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], pages: Tensor, attn_metadata: Any, layer: Any
    ) -> Any:
        def attend(step: DenseMetadata) -> Tensor:
            latent, rope = q if isinstance(q, tuple) else latent_and_rope(q, self.key.spec.v_dim)
            k_scale, v_scale = self._scales(layer, latent, layer._k_scale)
            out = self.shared.decoder.run(
                step, self._queries(step, latent), as_pages(pages, self.key.cache_dtype),
                q_rope=self._queries(step, rope), sm_scale=self.scale,
                k_scale=k_scale, v_scale=v_scale,
            )  # fmt: skip
            padding = len(latent) - len(out)
            return pad(out, (0, 0, 0, 0, 0, padding)) if padding else out

        # A prompt's last token may count as prefill, and then q lacks its row.
        out = None if attn_metadata.num_prefills else self._attend_if_ours(attn_metadata, attend)
        return super().forward_mqa(q, pages, attn_metadata, layer) if out is None else (out, None)


def install_dense(
    target: torch.nn.Module, config: Any, device: torch.device, settings: Settings
) -> InstalledBackend:
    """Extend each of `target`'s decoding layers, or raise `Unsupported` and change none."""
    model = config.model_config
    _require_supported_mode(config)
    require_half(model.dtype)
    tokens, layers = _tokens_in_a_step(config), _decode_layers(target, config)
    keys = {layer: _kernel_key(layer, model.dtype, tokens) for layer in layers}
    if not keys:
        raise Unsupported("the model has no attention layer that decodes")
    longest = max(key.spec.keys_at(model.max_model_len) for key in keys.values())
    require_lists_to_fit(config.scheduler_config.max_num_seqs, longest)

    stock = dict.fromkeys(layer.attn_backend.__name__ for layer in keys)
    decoder, backend_info = build_decoder(
        device, dict.fromkeys(keys.values()), settings, " and ".join(stock),
        stock_is_triton=stock.keys() <= set(TRITON),
    )  # fmt: skip
    check_page_packing(device)
    shared = SharedState(decoder, PlanLog(decoder.specs), settings)
    for layer, key in keys.items():
        impl = layer.impl
        impl.__class__ = extended(impl.__class__, WavefillMla if key.spec.mla else WavefillGqa)
        impl.key, impl.shared = key, shared
        layer.attn_backend = extended(layer.attn_backend, WavefillBackend)
    graphed = largest_graphed_batch(config, tokens)
    list_bytes = index_list_bytes(decoder.specs, graphed, model.max_model_len)
    return InstalledBackend(decoder, backend_info, [layer.impl for layer in keys], list_bytes)


def _require_supported_mode(config: Any) -> None:
    model = config.model_config
    masks = model.is_encoder_decoder, model.is_diffusion, model.rswa_window
    require_dense_mode(
        fast_prefill=config.cache_config.kv_sharing_fast_prefill,
        special_mask=any(masks) or config.attention_config.use_non_causal,
    )


def _tokens_in_a_step(config: Any) -> int:
    speculation = config.speculative_config
    return dense_tokens(
        speculation.num_speculative_tokens if speculation else 0,
        varying=any(getattr(speculation, name, None) for name in VARYING_DRAFTS),
        prefix_lm=config.model_config.is_mm_prefix_lm,
    )


def _decode_layers(target: torch.nn.Module, config: Any) -> Iterator[Any]:
    """Yield each attention layer that decodes, and raise `Unsupported` at one that we lack.

    A hybrid model's recurrent layers, a vision tower's and a draft model's are passed over.
    """
    # Under `--model-impl transformers`, 0.26 has its layers in a dict, and not as children.
    own = {*target.modules(), *getattr(target, "attention_instances", {}).values()}
    for layer in config.compilation_config.static_forward_context.values():
        if not isinstance(layer, AttentionLayerBase) or isinstance(layer, MambaBase):
            continue
        if getattr(layer, "attn_type", None) in CACHELESS or (
            config.speculative_config and layer not in own
        ):
            continue
        if type(layer) not in (Attention, MLAAttention):
            raise Unsupported(f"the model has {type(layer).__name__} layers, which we do not serve")
        backend = layer.get_attn_backend()
        if backend.__name__ not in EXTENDED:
            raise Unsupported(f"vLLM chose {backend.__name__}, which we do not extend")
        yield layer


def _kernel_key(layer: Any, dtype: torch.dtype, tokens: int) -> KernelKey:
    """Return the key of a layer's kernels, or raise `Unsupported` if we do not serve it."""
    impl, mla, fp8 = layer.impl, isinstance(layer, MLAAttention), is_fp8(layer.kv_cache_dtype)
    if not fp8 and layer.kv_cache_dtype not in ("auto", str(dtype).removeprefix("torch.")):
        raise Unsupported(f"the KV cache is {layer.kv_cache_dtype}, under a model in {dtype}")
    _require_supported_layer(layer, mla, fp8)
    backend = layer.attn_backend
    if mla and tokens > 1 and backend.get_builder_cls().query_len_support.name == "SINGLE_ONLY":
        raise drafts_are_prefill(backend.__name__)
    dims = layer.head_size, layer.kv_lora_rank if mla else layer.head_size_v
    window = sliding_window(layer)
    spec = served_spec((layer.num_heads, layer.num_kv_heads), dims, mla, fp8, window, tokens)
    narrow = torch.float8_e5m2 if layer.kv_cache_dtype == "fp8_e5m2" else torch.float8_e4m3fn
    sinks = None if mla or impl.sinks is None else impl.sinks.dtype
    capped = not mla and bool(impl.logits_soft_cap)
    return KernelKey(spec, dtype, narrow if fp8 else dtype, capped, sinks, live_scales=fp8)


def _require_supported_layer(layer: Any, mla: bool, fp8: bool) -> None:
    """Raise `Unsupported` if the layer has a feature that our kernels lack."""
    impl, scales = layer.impl, (layer._q_scale, layer._k_scale, layer._v_scale)
    features = {
        "FP8 scales that are not one float32 for each layer": fp8
        and any((scale.numel(), scale.dtype) != (1, torch.float32) for scale in scales)
    }
    if not mla:
        features |= {
            "ALiBi": impl.alibi_slopes is not None,
            "cross-attention": layer.attn_type != AttentionType.DECODER,
            "chunked local attention": getattr(impl, "chunk_lookback", -1) >= 0,
            f"a logit cap above {MAX_LOGIT_CAP}": (impl.logits_soft_cap or 0) > MAX_LOGIT_CAP,
            "values of another width than their keys": layer.head_size_v != layer.head_size,
            "a cache that is written as it is read": (
                layer.attn_backend.forward_includes_kv_cache_update
            ),
        }
    if found := [feature for feature, present in features.items() if present]:
        raise Unsupported(f"the model has layers with {found[0]}")
