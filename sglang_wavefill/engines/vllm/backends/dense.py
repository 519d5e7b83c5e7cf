"""Extends vLLM's dense backends and layers with our kernel, for steps that only decode or verify.

vLLM has stored the new tokens by then, so the cache is only read.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import pad
from vllm.v1.attention.backend import AttentionCGSupport, AttentionImplBase

from sglang_wavefill.engines.common.dense import (
    build_decoder,
    choose_layers,
    open_routes,
    require_half,
    served_layers,
)
from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.hooks import extended
from sglang_wavefill.engines.common.report import PlanLog
from sglang_wavefill.engines.vllm.compat import has_narrow_lse
from sglang_wavefill.engines.vllm.support import (
    VARYING_DRAFTS,
    dense_tokens,
    require_dense_mode,
    require_lists_to_fit,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.arguments import Scale
from sglang_wavefill.ops.dense.decoder import DenseDecoder, DenseMetadata
from sglang_wavefill.ops.dense.params import FP8S, KernelKey, latent_and_rope
from sglang_wavefill.ops.dense.selftest import check_page_packing
from sglang_wavefill.ops.dense.spec import index_list_bytes
from sglang_wavefill.settings import Settings

from .dense_layers import causal_impl, decoding_layers, kernel_key, stock_is_triton
from .dense_metadata import (
    MetadataBuilder,
    as_pages,
    is_uniform,
    largest_graphed_batch,
    rank_context,
)
from .dense_races import dense_races
from .installed import InstalledBackend

T = TypeVar("T")
JOINED = "TRITON_FLASH_ATTN"
"""It gives Triton the steps in which an image attends both ways, and FlashAttention the rest."""


class WavefillBackend:
    """A mixin that makes a stock backend class use `WavefillBuilder`."""

    @classmethod
    def get_builder_cls(cls) -> type:
        joined = cls.get_name() == JOINED  # type: ignore[attr-defined]
        ours = WavefillJoinedBuilder if joined else WavefillBuilder
        return extended(super().get_builder_cls(), ours)  # type: ignore[misc]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return False


class WavefillBuilder:
    """A mixin that tells our `MetadataBuilder` of each step that stock's builder sees.

    Stock's metadata is still built at every step, so any call can be left to stock.
    """

    _has_built = False
    _metadata_builder: MetadataBuilder | None = None

    def __init__(self, spec: Any, names: list[str], config: Any, *rest: Any, **options: Any):
        super().__init__(spec, names, config, *rest, **options)  # type: ignore[call-arg]
        every = (config.compilation_config.static_forward_context[name] for name in names)
        layers = [layer for layer in every if isinstance(causal_impl(layer), WavefillImpl)]
        if not layers:
            return
        # Either would change the table or the lengths without a new `build`.
        self.supports_update_block_table = self.supports_draft_decode_metadata_update = False
        self._has_stock_layers = len(layers) < len(names)
        impls = [*map(causal_impl, layers)]
        decoder, log, _ = impls[0].shared
        self._tokens = decoder.specs[0].tokens
        self._metadata_builder = MetadataBuilder(decoder, log, layers, spec.block_size, config)
        for impl in impls:
            impl.metadata_builder = self._metadata_builder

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
        if not (builder := self._metadata_builder):
            return stock(fast_build=fast_build)
        # FlashAttention reads the model's windows in its first build, unless that is a fast one.
        if not self._has_built:
            self._has_built = True
            stock(fast_build=fast_build)
        # A fast build leaves out the schedule that only stock's kernel would read. A replay is
        # given the padded number of requests of its capture, and so takes the same routes.
        common = common_attn_metadata if is_uniform(common_attn_metadata, self._tokens) else None
        all_ours = common and not self._has_stock_layers and builder.all_ours(common.num_reqs)
        metadata = stock(fast_build=fast_build or bool(all_ours))
        builder.begin(common, metadata)
        return metadata


class WavefillJoinedBuilder:
    """A mixin that extends only the causal one of a joined backend's two builders."""

    causal_builder: Any

    def __init__(self, spec: Any, names: list[str], config: Any, device: torch.device):
        super().__init__(spec, names, config, device)  # type: ignore[call-arg]
        ours = extended(self.causal_builder.__class__, WavefillBuilder)
        self.causal_builder = ours(spec, names, config, device)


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
    """Whether a step has come to us to be routed, whichever kernel then ran it."""

    def _attend_if_ours(self, metadata: Any, attend: Callable[[DenseMetadata], T]) -> T | None:
        """Call `attend` on the step's metadata, or return `None` if stock must run the step."""
        try:
            if self.metadata_builder and (step := self.metadata_builder.find(self, metadata)):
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
    lse_dtype: torch.dtype
    """The dtype of stock's log-sum-exp. Ranks exchange theirs, and one of them may run stock."""

    def forward_mqa(
        self, q: Tensor | tuple[Tensor, Tensor], pages: Tensor, attn_metadata: Any, layer: Any
    ) -> Any:
        def attend(step: DenseMetadata) -> tuple[Tensor, Tensor | None]:
            latent, rope = q if isinstance(q, tuple) else latent_and_rope(q, self.key.spec.v_dim)
            k_scale, v_scale = self._scales(layer, latent, layer._k_scale)
            rows = self._queries(step, latent)
            lse = rows.new_empty(rows.shape[:2], dtype=torch.float32) if self.key.lse else None
            out = self.shared.decoder.run(
                step, rows, as_pages(pages, self.key.cache_dtype),
                q_rope=self._queries(step, rope), sm_scale=self.scale,
                k_scale=k_scale, v_scale=v_scale, lse=lse,
            )  # fmt: skip
            if padding := len(latent) - len(out):
                out = pad(out, (0, 0, 0, 0, 0, padding))
                lse = None if lse is None else pad(lse, (0, 0, 0, padding))
            return out, None if lse is None else lse.to(self.lse_dtype)

        # A prompt's last token may count as prefill, and then q lacks its row.
        ours = None if attn_metadata.num_prefills else self._attend_if_ours(attn_metadata, attend)
        return ours or super().forward_mqa(q, pages, attn_metadata, layer)


def install_dense(
    target: torch.nn.Module, config: Any, device: torch.device, settings: Settings
) -> InstalledBackend:
    """Extend each of `target`'s layers that is ours at some batch size.

    Raises `Unsupported`, and changes nothing, if we can serve none of them.
    """
    dtype, context = config.model_config.dtype, rank_context(config)
    _require_supported_mode(config)
    require_half(dtype)
    tokens, ranks = _tokens_in_a_step(config), config.parallel_config.decode_context_parallel_size
    keys, lacking = served_layers(
        decoding_layers(target, config),
        partial(kernel_key, dtype=dtype, tokens=tokens, ranks=ranks),
    )
    requests, races = config.scheduler_config.max_num_seqs, dense_races(config, keys, settings)
    routes = open_routes(keys, races, stock_is_triton, requests, device, settings)
    ours, slower = choose_layers(keys, routes)
    specs = {key.spec for key in ours.values()}
    require_lists_to_fit(requests, max((spec.keys_at(context) for spec in specs), default=0))

    within = " and ".join(dict.fromkeys(layer.attn_backend.__name__ for layer in ours or keys))
    within += f", on 1/{ranks} of the keys" * (ranks > 1)
    decoder, backend_info = build_decoder(keys, lacking | slower, routes, device, within)
    if ours:
        check_page_packing(device)
    shared = SharedState(decoder, PlanLog(decoder.specs), settings)
    for layer, key in ours.items():
        impl = causal_impl(layer)
        impl.__class__ = extended(impl.__class__, WavefillMla if key.spec.mla else WavefillGqa)
        impl.key, impl.shared = key, shared
        if key.lse:
            impl.lse_dtype = dtype if has_narrow_lse(layer.attn_backend) else torch.float32
    # Another rank may find those layers faster on ours. All must still capture the same graphs.
    for layer in keys if config.parallel_config.world_size_across_dp > 1 else ours:
        layer.attn_backend = extended(layer.attn_backend, WavefillBackend)
    list_bytes = index_list_bytes(specs, largest_graphed_batch(config, tokens), context)
    return InstalledBackend(decoder, backend_info, [*map(causal_impl, ours)], list_bytes)


def _require_supported_mode(config: Any) -> None:
    model = config.model_config
    masks = model.is_encoder_decoder, model.is_diffusion, model.rswa_window
    require_dense_mode(
        fast_prefill=config.cache_config.kv_sharing_fast_prefill,
        special_mask=any(masks) or config.attention_config.use_non_causal,
    )


def _tokens_in_a_step(config: Any) -> int:
    return dense_tokens(
        config.num_speculative_tokens,
        varying=any(getattr(config.speculative_config, name, None) for name in VARYING_DRAFTS),
        prefix_lm=config.model_config.is_mm_prefix_lm,
    )
