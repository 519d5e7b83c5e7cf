"""Predicts for `wavefill check` what SGLang would run for a V4 or DSA model, and its indexer."""

import argparse
from collections.abc import Mapping
from functools import partial

from sglang_wavefill.engines.common.args import NAME
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.indexer_routes import (
    check_indexer_overrides,
    indexer_specs,
    predict_indexer,
)
from sglang_wavefill.engines.common.predict import (
    ServerConfig,
    adaptive_warning,
    bad_shapes_as_unsupported,
)
from sglang_wavefill.engines.common.predict_sparse import (
    V4_CACHE,
    Attention,
    require_bfloat16,
    require_v4_cache,
    route_sparse,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.models.checkpoint import Checkpoint
from sglang_wavefill.models.sparse import DsaModel, SparseModel, V4Model, V41Model, dsa_is_fp8
from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.race.indexer import IndexerRace, indexer_races
from sglang_wavefill.race.sparse import dsa_kernel, raced_rows, sparse_races, v4_kernel

from .args import is_on
from .compat import insists_on_tilelang_indexer
from .defaults import (
    attention_tp_size,
    captured_batches,
    with_draft_defaults,
    with_sparse_context_parallelism,
)
from .support import (
    require_dsa_mode,
    require_supported_architecture,
    require_supported_indexer,
    require_verifying_backend,
)

DSA_CACHES = ("auto", "bf16", "bfloat16", "fp8_e4m3")
OVERLAP_VARIABLE = "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP"


def predict_sparse(model: SparseModel, server: ServerConfig, report: CheckReport) -> None:
    """Add a sparse model's routes to `report`, by the checks of `build_v4` and `build_dsa`."""
    gpu, environment, is_v4 = server.gpu, server.environment, isinstance(model, V4Model)
    if is_v4 and gpu.architecture != SM90 and is_on(environment, OVERLAP_VARIABLE, default=True):
        report.warnings.append(
            "on sm120, operators have cured V4's corrupt output under load with "
            f"{OVERLAP_VARIABLE}=0. That is SGLang's setting, and is the same with stock attention"
        )
    server_args = with_sparse_context_parallelism(
        with_draft_defaults(server.server_args, architecture="")
    )
    specs, cache, stock = _sparse_specs(model, server.checkpoint, server_args, gpu, environment)
    tokens, batches = _verified_tokens(server_args, report), captured_batches(server_args, is_v4)
    races = sparse_races(specs, "sglang", stock, max(batches), tokens)
    find_races = partial(_indexer_races, model, server, max(batches), tokens)
    indexer_routes = route_sparse(
        specs, races, server, report, cache=cache, batches=batches, tokens=tokens,
        route_indexer=partial(predict_indexer, find_races, server, batches, tokens),
    )  # fmt: skip
    if isinstance(model, V41Model):
        report.warnings.append("only V4.1's attention is ours: its indexer and block stay stock")
    check_indexer_overrides(indexer_routes.ours, server, report)


def _sparse_specs(
    model: SparseModel, checkpoint: Checkpoint, server_args: argparse.Namespace, gpu: Gpu,
    environment: Mapping[str, str],
) -> Attention:  # fmt: skip
    dtype = (
        server_args.dtype if server_args.dtype != "auto" else checkpoint.config.dtype or "bfloat16"
    )
    require_bfloat16(dtype)
    with bad_shapes_as_unsupported():
        if isinstance(model, V4Model):
            return _v4_specs(model, server_args, v4_kernel("sglang", gpu.architecture, environment))
        return _dsa_specs(model, checkpoint, server_args, gpu, environment)


def _v4_specs(model: V4Model, server_args: argparse.Namespace, stock: str) -> Attention:
    if server_args.dsv4_attn_backend not in ("auto", "flashmla"):
        raise Unsupported(f"we do not extend --dsv4-attn-backend {server_args.dsv4_attn_backend}")
    require_v4_cache(server_args.kv_cache_dtype, packed=("auto", "fp8_e4m3"))
    specs = model.specs(attention_tp_size(server_args), server_args.context_length)
    return Attention(specs, V4_CACHE, stock)


def _dsa_specs(
    model: DsaModel, checkpoint: Checkpoint, server_args: argparse.Namespace, gpu: Gpu,
    environment: Mapping[str, str],
) -> Attention:  # fmt: skip
    config = checkpoint.config
    require_supported_architecture(checkpoint.architecture)
    named = None if server_args.attention_backend == NAME else server_args.attention_backend
    require_verifying_backend(server_args, server_args.prefill_attention_backend or named, named)
    if server_args.kv_cache_dtype not in DSA_CACHES:
        raise Unsupported(f"a KV cache in {server_args.kv_cache_dtype} is not served")
    fp8 = dsa_is_fp8(server_args.kv_cache_dtype, gpu.architecture)
    prefill, decode = _default_sub_backends(model, gpu, fp8)
    prefill, decode = (
        server_args.dsa_prefill_backend or prefill,
        server_args.dsa_decode_backend or decode,
    )
    if fp8 and ("trtllm" in (prefill, decode) or prefill == decode == "tilelang"):
        raise Unsupported(
            f"with {prefill} for prefill and {decode} for decode, the KV cache has unscaled FP8 "
            "rows, not 656-byte FP8 rows or bf16 ones"
        )
    fused = is_on(environment, "SGLANG_DSA_FUSE_TOPK", default=True)
    require_dsa_mode(
        decode, pooled_indexer=config.index_kpool > 1, context_parallel=server_args.dcp_size > 1,
        hisparse=server_args.enable_hisparse, sinks=config.learnable_sink, ue8m0_scales=False,
        unfused_flashinfer_top_k=server_args.dsa_topk_backend == "flashinfer" and not fused,
    )  # fmt: skip
    rows = f"DSA's {'FP8' if fp8 else 'bf16'} rows, in place of {decode}"
    specs = model.specs(attention_tp_size(server_args), fp8)
    return Attention(specs, rows, dsa_kernel(decode, specs[0].layout))


def _default_sub_backends(model: DsaModel, gpu: Gpu, fp8: bool) -> tuple[str, str]:
    """Return the DSA sub-backends that SGLang chooses for prefill and for decode."""
    if gpu.architecture == SM90:
        return ("flashmla_kv", "flashmla_kv") if fp8 else ("flashmla_sparse", "fa3")
    if fp8 and model.model_type == "glm_moe_dsa":
        return "flashinfer_sparse_mla", "flashinfer_sparse_mla"
    return "trtllm" if fp8 else "flashmla_sparse", "trtllm"


def _verified_tokens(server_args: argparse.Namespace, report: CheckReport) -> int:
    """Return the rows of attention that a request has in a step, whichever algorithm drafts."""
    if not (algorithm := server_args.speculative_algorithm):
        return 1
    if not (drafts := server_args.speculative_num_draft_tokens):
        report.warnings.append(
            f"{algorithm} is checked at one token to a request. "
            "For its own routes, give --speculative-num-draft-tokens"
        )
    elif server_args.speculative_adaptive:
        report.warnings.append(adaptive_warning(drafts))
    return int(drafts or 1)


def _indexer_races(
    model: SparseModel, server: ServerConfig, requests: int, tokens: int
) -> list[IndexerRace]:
    """Return a race for each of the indexer's shapes, of which captured graphs run the last.

    Raises `KeepStockIndexer` where the server does.
    """
    server_args, environment, stock = server.server_args, server.environment, "deepgemm"
    require_supported_indexer(fp4=isinstance(model, V41Model))
    if isinstance(model, V4Model):
        if model.index_ratio not in model.compress_ratios:
            return []
        stock = _v4_indexer(server.gpu, environment)
        fp4 = server_args.enable_deepseek_v4_fp4_indexer
        require_supported_indexer(fp4=fp4, pytorch=stock == "pytorch")
    ragged = environment.get("SGLANG_RAGGED_VERIFY_MODE") == "compact"
    return indexer_races(
        indexer_specs(model.indexer(), 1 if ragged else tokens), "sglang", stock,
        raced_rows(requests, tokens), server_args.context_length or model.max_position_embeddings,
    )  # fmt: skip


def _v4_indexer(gpu: Gpu, environment: Mapping[str, str]) -> str:
    """Return the kernel that would score V4's keys. On sm120 both variables default on."""
    on_sm120 = gpu.architecture != SM90
    insists = on_sm120 and insists_on_tilelang_indexer()
    if insists or is_on(environment, "SGLANG_OPT_USE_TILELANG_INDEXER", default=on_sm120):
        return "tilelang"
    pytorch = is_on(environment, "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", default=on_sm120)
    return "pytorch" if pytorch else "deepgemm"
