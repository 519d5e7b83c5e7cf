"""Describes the races of a dense model's layers against the backends that vLLM chose."""

import math
from collections.abc import Mapping
from typing import Any

from vllm import envs

from sglang_wavefill.engines.common.args import installed_release
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.params import KernelKey
from sglang_wavefill.ops.dense.spec import WIDE_DIM, DenseSpec
from sglang_wavefill.race.base import Race, graph_batches
from sglang_wavefill.race.dense import DenseRace, serving_of
from sglang_wavefill.race.sharing import with_sharing
from sglang_wavefill.settings import Settings

from .dense_layers import causal_impl
from .dense_metadata import rank_context

KERNELS = {
    "TRITON_ATTN": "vllm_triton", "TRITON_MLA": "vllm_triton", "FLASH_ATTN_MLA": "fa3",
    "FLASHINFER": "flashinfer", "FLASHMLA": "flashmla",
}  # fmt: skip
SMALL_PAGES, SMALL_PAGE_KERNELS = 64, ("flashinfer", "xqa", "flashmla")


def dense_races(config: Any, keys: Mapping[Any, KernelKey], settings: Settings) -> list[Race]:
    """Return the races for these layers, of which there must be at least one."""
    gpu = describe_gpu(next(iter(keys))._k_scale.device, settings.sm_count)
    choices = {
        "context_limit": rank_context(config),
        "heads_first": "HN" in (envs.VLLM_KV_CACHE_LAYOUT or ""),
        "splits": config.attention_config.flash_attn_max_num_splits_for_cuda_graph,
        # One schedule serves all of FlashAttention's layers, so they must have the same window.
        "scheduled": len({key.spec.window for key in keys.values()}) == 1,
    }

    def race(layer: Any, key: KernelKey) -> DenseRace:
        kernel = _kernel_of(layer, key.spec)
        serving = serving_of(
            key, page_size=_page_size(config, layer, kernel, key.spec),
            narrow_q=key.spec.fp8 and bool(layer.impl.supports_quant_query_input), **choices,
        )  # fmt: skip
        return DenseRace(
            spec=key.spec, engine="vllm", stock=kernel, serving=serving,
            batches=graph_batches(config.scheduler_config.max_num_seqs, key.spec.tokens),
            shares=settings.share_prefixes,
        )  # fmt: skip

    return with_sharing(map(race, keys, keys.values()), gpu)


def _kernel_of(layer: Any, spec: DenseSpec) -> str:
    impl = causal_impl(layer)
    suits_xqa = spec.dim <= WIDE_DIM and (spec.tokens == 1 or installed_release("vllm") != "0.26.0")
    if suits_xqa and getattr(impl, "supports_xqa_or_trtllm_gen_decode", False):
        return "xqa"
    return KERNELS.get(layer.attn_backend.get_name()) or f"fa{impl.vllm_flash_attn_version}"


def _page_size(config: Any, layer: Any, kernel: str, spec: DenseSpec) -> int:
    """Foresee the kernel's page size, which vLLM settles only after the model is loaded."""
    if kernel == "fa4" and spec.fp8:
        return SMALL_PAGES
    block: int = layer.attn_backend.get_preferred_block_size(config.cache_config.block_size)
    return math.gcd(block, SMALL_PAGES) if kernel in SMALL_PAGE_KERNELS else block
