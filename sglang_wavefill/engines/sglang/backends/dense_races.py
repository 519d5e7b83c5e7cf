"""Describes the races of a dense model's layers against the backend that SGLang built."""

from collections.abc import Mapping
from typing import Any

import torch

from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.params import KernelKey
from sglang_wavefill.ops.dense.spec import WIDE_DIM, DenseSpec
from sglang_wavefill.race.base import Race, graph_batches
from sglang_wavefill.race.dense import DenseRace, serving_of
from sglang_wavefill.race.sharing import with_sharing
from sglang_wavefill.settings import Settings

KERNELS = {
    "TritonAttnBackend": "sglang_triton", "FlashAttentionBackend": "fa3",
    "FlashInferAttnBackend": "flashinfer", "FlashInferMLAAttnBackend": "flashinfer",
    "FlashMLABackend": "flashmla",
}  # fmt: skip
# Either of these stops FlashAttention's backend from making a schedule once a step.
UNSCHEDULED = ("_disable_scheduler_metadata_precompute", "fa3_upgrades_to_fa4")


def dense_races(
    stock: Any, runner: Any, keys: Mapping[Any, KernelKey], settings: Settings
) -> list[Race]:
    """Return the races for those layers whose stock call we have. `stock` must be unextended."""
    gpu = describe_gpu(torch.device(runner.device, runner.gpu_id), settings.sm_count)
    choices = {
        "page_size": runner.page_size,
        "context_limit": runner.model_config.context_len,
        "splits": getattr(stock, "max_kv_splits", getattr(stock, "num_splits", 0)),
        "scheduled": not any(getattr(stock, name, False) for name in UNSCHEDULED),
    }
    races = (
        DenseRace(
            spec=key.spec, engine="sglang", stock=kernel, serving=serving_of(key, **choices),
            batches=graph_batches(runner.req_to_token_pool.size, key.spec.tokens),
            shares=settings.share_prefixes,
        )
        for key in dict.fromkeys(keys.values())
        if (kernel := _kernel_of(stock, key.spec))
    )  # fmt: skip
    return with_sharing(races, gpu)


def _kernel_of(stock: Any, spec: DenseSpec) -> str | None:
    """Return the kernel's name, or `None` for FlashAttention 4, whose call we lack."""
    kernel, too_wide = KERNELS[type(stock).__name__], not spec.mla and spec.dim > WIDE_DIM
    is_fa4 = kernel == "fa3" and (too_wide or getattr(stock, "fa_impl_ver", 3) == 4)
    return None if is_fa4 else kernel
