"""Predicts for `wavefill check` what an SGLang server would run.

Dense models are here, and V4 and DSA are in `predict_sparse`.
"""

import argparse
from collections.abc import Mapping
from dataclasses import replace

from sglang_wavefill.engines.common.args import NAME
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.dense_routes import NO_RACE
from sglang_wavefill.engines.common.predict import (
    ServerConfig,
    adaptive_warning,
    bad_shapes_as_unsupported,
)
from sglang_wavefill.engines.common.predict_dense import (
    dense_specs,
    require_dense_dtype,
    route_dense,
)
from sglang_wavefill.errors import BadInput, Unsupported, refuse_modes
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.sparse import DsaModel, SparseModel, dsa_is_fp8
from sglang_wavefill.models.stock_backends import sglang_kernel
from sglang_wavefill.ops.dense.spec import WIDE_DIM, DenseSpec, index_list_bytes

from .args import parse_serve_arguments, wavefill_flags
from .defaults import (
    attention_tp_size,
    captured_batches,
    decodes_on_dsa,
    dense_backend,
    with_draft_defaults,
)
from .predict_sparse import predict_sparse
from .support import (
    DENSE_NAMES,
    IDLE,
    SKIPPED_INDEXER,
    TESTED_RELEASES,
    dense_drafts,
    flag_obstacle,
    flagged_fields,
    never_decodes,
    require_dense_mode,
    require_plain_dsa_rows,
    require_served_mode,
    require_supported_architecture,
)

FP8_CACHES, HALF_CACHES = ("fp8_e4m3", "fp8_e5m2"), ("auto", "bf16", "bfloat16")


def predict_dense(model: DenseModel, server: ServerConfig, report: CheckReport) -> None:
    """Add a dense model's routes to `report`, by the checks that `build_dense` makes."""
    config, server_args, gpu = server.checkpoint.config, server.server_args, server.gpu
    require_dense_mode(
        context_parallel=server_args.dcp_size > 1 or server_args.enable_prefill_cp,
        two_batch_overlap=server_args.enable_two_batch_overlap,
        diffusion=bool(server_args.dllm_algorithm), encoder_decoder=config.is_encoder_decoder,
        unified_memory=server_args.enable_unified_memory,
        megakernel=server_args.enable_nvidia_megakernel,
    )  # fmt: skip
    require_supported_architecture(architecture := server.checkpoint.architecture)
    require_dense_dtype(server)
    if server_args.kv_cache_dtype not in (*FP8_CACHES, *HALF_CACHES):
        raise Unsupported(f"a KV cache in {server_args.kv_cache_dtype} is not served")
    stock = dense_backend(server_args, architecture, bool(model.kv_lora_rank), gpu)
    if stock not in DENSE_NAMES:
        raise Unsupported(f"we do not extend the {stock} backend")
    speculation = with_draft_defaults(server_args, architecture)
    drafts = dense_drafts(speculation, server_args.prefill_attention_backend or stock, stock)
    if drafts and server_args.speculative_adaptive:
        report.warnings.append(adaptive_warning(drafts))
    with bad_shapes_as_unsupported():
        tp_size, fp8 = attention_tp_size(server_args), server_args.kv_cache_dtype in FP8_CACHES
    specs, lacking = dense_specs(
        model, server, report, tp_size=tp_size, fp8=fp8, tokens=drafts or 1
    )
    if specs[0].mla and specs[0].fp8 and server.checkpoint.fp8_cache:
        report.warnings.append(
            "an FP8 MLA cache stays on stock, unless its stored scales are all 1"
        )

    batches = captured_batches(server_args, is_v4=False)
    kernels = {spec: _stock_kernel(stock, spec) for spec in specs}
    specs = route_dense(kernels, lacking, server, report, batches=batches, max_requests=batches[-1])
    if context := server_args.context_length or config.max_position_embeddings:
        report.index_list_bytes = index_list_bytes(specs, batches[-1], context)


def _stock_kernel(backend: str, spec: DenseSpec) -> str:
    """Return the kernel that the backend runs for the spec, by the name that tables give it."""
    if backend == "fa3" and not spec.mla and spec.dim > WIDE_DIM:
        return NO_RACE  # It is FlashAttention 4.
    return sglang_kernel(backend)


def predict_dsa_as_dense(model: DsaModel, server: ServerConfig, report: CheckReport) -> None:
    """Add the routes of a DSA model whose command names a dense backend."""
    config, cache = server.checkpoint.config, server.server_args.kv_cache_dtype
    refuse_modes(
        {"a pooled indexer": config.index_kpool > 1, "DSA with sinks": config.learnable_sink}
    )
    with bad_shapes_as_unsupported():
        require_plain_dsa_rows(fp8=dsa_is_fp8(cache, server.gpu.architecture))
    report.warnings.append(SKIPPED_INDEXER)
    # SGLang resolves a DSA model's `auto` cache before it looks at the checkpoint.
    checkpoint = replace(server.checkpoint, quantisation=None)
    predict_dense(model.without_indexer(), replace(server, checkpoint=checkpoint), report)


class SglangPredictor:
    """The `Predictor` for SGLang."""

    tested_releases = TESTED_RELEASES
    plugin_group, plugins_variable = "sglang.srt.plugins", "SGLANG_PLUGINS"
    predict_dense = staticmethod(predict_dense)

    def predict_sparse(self, model: SparseModel, server: ServerConfig, report: CheckReport) -> None:
        if isinstance(model, DsaModel) and not decodes_on_dsa(server.server_args):
            predict_dsa_as_dense(model, server, report)
        else:
            predict_sparse(model, server, report)

    def loads_plugin(self, listed: str) -> bool:
        plugins = [name.strip() for name in listed.split(",")]
        return NAME in plugins or not any(plugins)

    def is_flagged(self, server_args: argparse.Namespace) -> bool:
        try:
            return bool(flagged_fields(server_args))
        except BadInput as error:
            raise Unsupported(str(error)) from None

    def add_flag(self, server_args: argparse.Namespace) -> None:
        added = parse_serve_arguments(wavefill_flags(server_args))
        vars(server_args).update(dict.fromkeys(flagged_fields(added), NAME))

    def why_idle(self, server_args: argparse.Namespace) -> str | None:
        return IDLE if never_decodes(server_args) else None

    def require_flag_to_arrive(self, server_args: argparse.Namespace) -> None:
        if obstacle := flag_obstacle(server_args):
            raise Unsupported(obstacle)

    def require_mode(self, server_args: argparse.Namespace, environment: Mapping[str, str]) -> None:
        if environment.get("SGLANG_PLATFORM"):
            raise Unsupported("with SGLANG_PLATFORM set, SGLang does not load our plugin")
        require_served_mode(server_args)
