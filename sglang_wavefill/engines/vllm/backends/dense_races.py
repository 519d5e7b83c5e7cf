"""Describes the races of a dense model's layers against the backends that vLLM chose."""

from collections.abc import Mapping
from typing import Any

from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.params import KernelKey
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.dense import DenseRace, batches_up_to, serving_of
from sglang_wavefill.race.sharing import with_sharing
from sglang_wavefill.settings import Settings

from .dense_layers import causal_impl
from .dense_metadata import rank_context

KERNELS = {
    "TRITON_ATTN": "vllm_triton", "TRITON_MLA": "vllm_triton",
    "FLASHINFER": "flashinfer", "FLASHMLA": "flashmla",
}  # fmt: skip


def dense_races(config: Any, keys: Mapping[Any, KernelKey], settings: Settings) -> list[Race]:
    """Return the races for these layers, of which there must be at least one."""
    gpu = describe_gpu(next(iter(keys))._k_scale.device, settings.sm_count)
    races = (
        DenseRace(
            spec=key.spec, engine="vllm", stock=_kernel_of(layer),
            batches=batches_up_to(config.scheduler_config.max_num_seqs),
            shares=settings.overrides.share_prefixes,
            serving=serving_of(
                key, page_size=config.cache_config.block_size, context_limit=rank_context(config)
            ),
        )
        for layer, key in keys.items()
    )  # fmt: skip
    return with_sharing(races, gpu)


def _kernel_of(layer: Any) -> str:
    version = getattr(causal_impl(layer), "vllm_flash_attn_version", 3)
    return KERNELS.get(layer.attn_backend.get_name(), f"fa{version}")
