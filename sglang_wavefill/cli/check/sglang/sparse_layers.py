"""The layers that SGLang would build for a V4 or DSA model, or why they would not be ours."""

import argparse
from collections.abc import Mapping

from ....engines.sglang.modes import (
    DSA_NAMES,
    NAME,
    require_dsa_mode,
    require_plain_architecture,
    require_verifying_backend,
)
from ....errors import Unsupported
from ....planner.devices import SM90, Gpu
from ....planner.layers import Layer
from ....planner.models import DsaModel, SparseModel, V4Model, dsa_is_fp8
from ....serving.checkpoint import Checkpoint
from ....serving.sglang.ranks import head_sharers
from ....serving.sglang.variables import is_on
from ..prospect import shapes_may_be_unserved
from ..sparse import V4_CACHE, require_bfloat16, require_v4_cache

DSA_CACHES = ("auto", "bf16", "bfloat16", "fp8_e4m3")


def sparse_layers(
    model: SparseModel, checkpoint: Checkpoint, served: argparse.Namespace, gpu: Gpu,
    environment: Mapping[str, str],
) -> tuple[list[Layer], str]:  # fmt: skip
    """Also returns the cache, in words."""
    dtype = served.dtype if served.dtype != "auto" else checkpoint.config.dtype or "bfloat16"
    require_bfloat16(dtype)
    with shapes_may_be_unserved():
        if isinstance(model, V4Model):
            return _v4_layers(model, served)
        return _dsa_layers(model, checkpoint, served, gpu, environment)


def _v4_layers(model: V4Model, served: argparse.Namespace) -> tuple[list[Layer], str]:
    if served.dsv4_attn_backend not in ("auto", "flashmla"):
        raise Unsupported(f"we do not extend --dsv4-attn-backend {served.dsv4_attn_backend}")
    require_v4_cache(served.kv_cache_dtype, packed=("auto", "fp8_e4m3"))
    return model.layers(head_sharers(served), served.context_length), V4_CACHE


def _dsa_layers(
    model: DsaModel, checkpoint: Checkpoint, served: argparse.Namespace, gpu: Gpu,
    environment: Mapping[str, str],
) -> tuple[list[Layer], str]:  # fmt: skip
    config = checkpoint.config
    require_plain_architecture((config.architectures or [""])[0])
    _require_dsa_backend(served)
    if served.kv_cache_dtype not in DSA_CACHES:
        raise Unsupported(f"a KV cache in {served.kv_cache_dtype} is not served")
    fp8 = dsa_is_fp8(served.kv_cache_dtype, gpu.architecture)
    prefill, decode = _default_sub_backends(model, gpu, fp8)
    prefill, decode = served.dsa_prefill_backend or prefill, served.dsa_decode_backend or decode
    if fp8 and ("trtllm" in (prefill, decode) or prefill == decode == "tilelang"):
        raise Unsupported(
            f"with {prefill} for prefill and {decode} for decode, the KV cache has unscaled FP8 "
            "rows, not 656-byte FP8 rows or bf16 ones"
        )
    fused = is_on(environment, "SGLANG_DSA_FUSE_TOPK", default=True)
    require_dsa_mode(
        decode, pooled_indexer=config.index_kpool > 1, context_parallel=served.dcp_size > 1,
        hisparse=served.enable_hisparse, sinks=config.learnable_sink, ue8m0_scales=False,
        unfused_flashinfer_top_k=served.dsa_topk_backend == "flashinfer" and not fused,
    )  # fmt: skip
    rows = f"DSA's {'FP8' if fp8 else 'bf16'} rows, in place of {decode}"
    return model.layers(head_sharers(served), fp8), rows


def _require_dsa_backend(served: argparse.Namespace) -> None:
    named = None if served.attention_backend == NAME else served.attention_backend
    if named not in (None, *DSA_NAMES):
        raise Unsupported(f"we serve a DSA model within the dsa backend, not {named}")
    if served.prefill_attention_backend and not named:
        raise Unsupported(
            "with --prefill-attention-backend, SGLang does not choose dsa for decode: "
            f"use --attention-backend dsa --decode-attention-backend {NAME}"
        )
    require_verifying_backend(served, served.prefill_attention_backend or named, named)


def _default_sub_backends(model: DsaModel, gpu: Gpu, fp8: bool) -> tuple[str, str]:
    """For prefill and for decode."""
    if gpu.architecture == SM90:
        return ("flashmla_kv", "flashmla_kv") if fp8 else ("flashmla_sparse", "fa3")
    if fp8 and model.model_type == "glm_moe_dsa":
        return "flashinfer_sparse_mla", "flashinfer_sparse_mla"
    return "trtllm" if fp8 else "flashmla_sparse", "trtllm"
