"""vLLM's stock dense backend and attention, with our kernel in the steps that only decode.

vLLM has stored the new token by then, so the cache is only read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImplBase

from sglang_wavefill.engines.common.dense import build_decoder, require_half
from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import extended
from sglang_wavefill.engines.common.report import PlanLog
from sglang_wavefill.engines.vllm.support import require_dense_mode, require_lists_to_fit
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.arguments import Scale
from sglang_wavefill.ops.dense.decoder import DenseDecoder, DenseMetadata
from sglang_wavefill.ops.dense.params import FP8S, KernelKey, latent_and_rope
from sglang_wavefill.ops.dense.selftest import check_page_packing
from sglang_wavefill.ops.dense.spec import index_list_bytes
from sglang_wavefill.settings import Settings

from .dense_metadata import (
    TRITON,
    MetadataBuilder,
    as_pages,
    decode_layers,
    kernel_key,
    largest_graphed_batch,
    only_decodes,
)
from .installed import InstalledBackend


class WavefillBackend:
    @classmethod
    def get_builder_cls(cls) -> type:
        return extended(super().get_builder_cls(), WavefillBuilder)  # type: ignore[misc]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False


class WavefillBuilder:
    """Stock's metadata is still built at every step, so any call can be left to stock."""

    _has_built = False

    def __init__(self, spec: Any, names: list[str], config: Any, *rest: Any, **options: Any):
        super().__init__(spec, names, config, *rest, **options)  # type: ignore[call-arg]
        # Either would change the table or the lengths without a new `build`.
        self.supports_update_block_table = self.supports_draft_decode_metadata_update = False
        layers = [config.compilation_config.static_forward_context[name] for name in names]
        decoder, log, _ = layers[0].impl.shared
        self._steps = MetadataBuilder(decoder, log, layers, spec.block_size, config)
        for layer in layers:
            layer.impl.steps = self._steps

    @classmethod
    def get_cudagraph_support(cls, *args: Any, **options: Any) -> Any:
        """A graph for mixed batches would freeze the choice between us and stock."""
        stock = super().get_cudagraph_support(*args, **options)  # type: ignore[misc]
        return min(stock, AttentionCGSupport.UNIFORM_SINGLE_TOKEN_DECODE, key=lambda it: it.value)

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
        metadata = stock(fast_build=fast_build or only_decodes(common_attn_metadata))
        self._steps.begin(common_attn_metadata, metadata)
        return metadata


class Shared(NamedTuple):
    """By all of a model's layers."""

    decoder: DenseDecoder
    log: PlanLog
    settings: Settings


class WavefillImpl(AttentionImplBase):  # type: ignore[misc]
    key: KernelKey
    shared: Shared
    steps: MetadataBuilder | None = None
    """The builder brings them, after the pass in which vLLM profiles its memory."""
    reached = False

    def _if_ours(self, metadata: Any, attend: Callable[[DenseMetadata], Tensor]) -> Tensor | None:
        try:
            if self.steps and (step := self.steps.find(self, metadata)):
                self.reached = True
                return attend(step)
        except Unsupported as error:
            fall_back(f"a decode call cannot be served: {error}", self.shared.settings)
        return None

    def _queries(self, step: DenseMetadata, q: Tensor) -> Tensor:
        """Drop the padding rows, and widen a q that vLLM narrowed to FP8 for a stock kernel."""
        return q[: step.plan.batch].to(self.key.dtype)

    def _scales(self, layer: Any, q: Tensor, v_scale: Tensor) -> tuple[Scale, Scale]:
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

        if self._if_ours(attn_metadata, attend) is not None:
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
            spare = len(latent) - len(out)
            return pad(out, (0, 0, 0, 0, 0, spare)) if spare else out

        # A prompt's last token may count as prefill, and then q lacks its row.
        out = None if attn_metadata.num_prefills else self._if_ours(attn_metadata, attend)
        return super().forward_mqa(q, pages, attn_metadata, layer) if out is None else (out, None)


def install_dense(config: Any, device: torch.device, settings: Settings) -> InstalledBackend:
    """No layer is changed until all have passed."""
    model = config.model_config
    _require_plain_mode(config)
    require_half(model.dtype)
    keys = {layer: kernel_key(layer, model.dtype) for layer in decode_layers(config)}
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
    shared = Shared(decoder, PlanLog(decoder.specs), settings)
    for layer, key in keys.items():
        impl = layer.impl
        impl.__class__ = extended(impl.__class__, WavefillMla if key.spec.mla else WavefillGqa)
        impl.key, impl.shared = key, shared
        layer.attn_backend = extended(layer.attn_backend, WavefillBackend)
    list_bytes = index_list_bytes(decoder.specs, largest_graphed_batch(config), model.max_model_len)
    return InstalledBackend(decoder, backend_info, [layer.impl for layer in keys], list_bytes)


def _require_plain_mode(config: Any) -> None:
    model = config.model_config
    masks = model.is_encoder_decoder, model.is_diffusion, model.is_mm_prefix_lm, model.rswa_window
    require_dense_mode(
        speculative=config.speculative_config is not None,
        fast_prefill=config.cache_config.kv_sharing_fast_prefill,
        special_mask=any(masks) or config.attention_config.use_non_causal,
    )
