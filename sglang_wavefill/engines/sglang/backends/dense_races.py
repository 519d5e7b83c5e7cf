"""Describes the races of a dense model's layers against the backend that SGLang built."""

from collections.abc import Mapping
from typing import Any

import torch

from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.dense.params import KernelKey
from sglang_wavefill.race.base import Race
from sglang_wavefill.race.dense import DenseRace, batches_up_to, serving_of
from sglang_wavefill.race.sharing import with_sharing
from sglang_wavefill.settings import Settings

KERNELS = {
    "TritonAttnBackend": "sglang_triton", "FlashAttentionBackend": "fa3",
    "FlashInferAttnBackend": "flashinfer", "FlashInferMLAAttnBackend": "flashinfer",
    "FlashMLABackend": "flashmla",
}  # fmt: skip


def dense_races(
    stock: Any, runner: Any, keys: Mapping[Any, KernelKey], settings: Settings
) -> list[Race]:
    """Return the races for these layers. `stock` must not have been extended yet."""
    gpu = describe_gpu(torch.device(runner.device, runner.gpu_id), settings.sm_count)
    races = (
        DenseRace(
            spec=key.spec, engine="sglang", stock=KERNELS[type(stock).__name__],
            batches=batches_up_to(runner.req_to_token_pool.size),
            shares=settings.overrides.share_prefixes,
            serving=serving_of(
                key, page_size=runner.page_size, context_limit=runner.model_config.context_len,
                splits=getattr(stock, "max_kv_splits", 0),
            ),
        )
        for key in keys.values()
    )  # fmt: skip
    return with_sharing(races, gpu)
