"""The stock backend and metadata builder, which also prepare our steps and claim less."""

from functools import partial
from typing import Any

from vllm.v1.attention.backend import AttentionCGSupport

from ...extend import extended
from .steps import Steps, only_decodes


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
        self._steps = Steps(decoder, log, layers, spec.block_size, config)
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
