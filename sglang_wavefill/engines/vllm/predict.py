"""Predicts for `wavefill check` what a vLLM server would run.

Dense models are here, and V4 and DSA are in `predict_sparse`.
"""

import argparse
from collections.abc import Mapping

from sglang_wavefill.engines.common.args import FLAG, NAME
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.predict import ServerConfig
from sglang_wavefill.engines.common.predict_dense import (
    dense_specs,
    require_dense_dtype,
    route_dense,
)
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.ops.dense.spec import WIDE_DIM, DenseSpec, index_list_bytes
from sglang_wavefill.planner.devices import SM90
from sglang_wavefill.planner.waves import ceil_div
from sglang_wavefill.race.dense import batches_up_to

from .args import backend_of, is_wavefill
from .compat import text_only_mode_is_causal, triton_mla_decodes_drafts
from .defaults import (
    captured_batches,
    max_requests,
    named_backend,
    speculative_config,
    verified_tokens,
)
from .predict_sparse import predict_sparse
from .support import (
    DENSE_BACKENDS,
    TESTED_RELEASES,
    TRITON_BACKENDS,
    UNEQUAL_WIDTHS,
    VARYING_DRAFTS,
    dense_tokens,
    drafts_are_prefill,
    is_fp8,
    lacking_feature,
    not_extended,
    require_dense_mode,
    require_lists_to_fit,
    require_served_mode,
    require_served_sharding,
)

TRITON = "vllm_triton"
# In these models an image's tokens attend to each other, in both directions.
PREFIX_LM_TYPES = (
    *("bagel", "gemma3", "gemma4", "molmo2", "molmo3", "moondream3"),
    *("paligemma", "shieldgemma2", "umm"),
)
# In these, all but the first few layers attend to chosen blocks of keys, in a class of their own.
BLOCK_SPARSE_TYPES = ("minimax_m3",)


def predict_dense(model: DenseModel, server: ServerConfig, report: CheckReport) -> None:
    """Add a dense model's routes to `report`, by the checks that `install_dense` makes."""
    config, server_args = server.checkpoint.config, server.server_args
    masks = (
        config.is_encoder_decoder, config.canvas_length, config.rswa_window,
        server_args.attention_config.get("use_non_causal"),
    )  # fmt: skip
    require_dense_mode(fast_prefill=server_args.kv_sharing_fast_prefill, special_mask=any(masks))
    tokens = dense_tokens(
        verified_tokens(server_args, report) - 1,
        varying=any(map(speculative_config(server_args).get, VARYING_DRAFTS)),
        prefix_lm=_is_prefix_lm(model, server),
    )
    require_dense_dtype(server)
    if config.uses_alibi:
        raise Unsupported(lacking_feature("ALiBi"))
    ranks, mla = server_args.decode_context_parallel_size, bool(model.kv_lora_rank)
    require_served_sharding(ranks, sparse=False, mla=mla, speculates=tokens > 1)
    specs, lacking = _served_specs(model, server, report, tokens)
    kernels = {spec: _stock_kernel(spec, model, server) for spec in specs}
    if TRITON in kernels.values() and mla and tokens > 1 and not triton_mla_decodes_drafts():
        raise drafts_are_prefill("TritonMLABackend")
    requests = max_requests(server_args)
    graphed = captured_batches(server_args, tokens, model.model_type)
    batches = sorted({*graphed, *batches_up_to(requests), requests})  # Some steps are eager.
    specs = route_dense(kernels, lacking, server, report, batches=batches, max_requests=requests)
    if context := server_args.max_model_len or config.max_position_embeddings:
        context = ceil_div(context, ranks)
        require_lists_to_fit(requests, max((spec.keys_at(context) for spec in specs), default=0))
        report.index_list_bytes = index_list_bytes(specs, max(graphed, default=0), context)


def _served_specs(
    model: DenseModel, server: ServerConfig, report: CheckReport, tokens: int
) -> tuple[list[DenseSpec], dict[str, str]]:
    """Return the specs that we can serve in vLLM, and why we cannot serve each other kind."""
    args = server.server_args
    tp_size, ranks = args.tensor_parallel_size, args.decode_context_parallel_size
    if tp_size % ranks:
        raise BadInput(f"vLLM refuses {ranks} context-parallel ranks among {tp_size} in all")
    # Those ranks gather their heads, so each attends as one of a smaller group would.
    specs, lacking = dense_specs(
        model, server, report, tp_size=tp_size // ranks, fp8=is_fp8(args.kv_cache_dtype),
        tokens=tokens,
    )  # fmt: skip
    report.facts["attention"] += f", over 1/{ranks} of the keys" * (ranks > 1)
    if model.model_type.startswith(BLOCK_SPARSE_TYPES):
        lacking["sparse"] = lacking_feature("block-sparse attention")
    obstacles = {spec: reason for spec in specs if (reason := _obstacle(spec, args))}
    lacking |= {spec.kind: reason for spec, reason in obstacles.items()}
    return [spec for spec in specs if spec not in obstacles], lacking


def _named_for(spec: DenseSpec, args: argparse.Namespace) -> str | None:
    kind = "mla_attention" if spec.mla else "sliding_window" if spec.window else "full_attention"
    return named_backend(args, kind)


def _obstacle(spec: DenseSpec, args: argparse.Namespace) -> str | None:
    """Return why vLLM's layers of this spec stay stock, or `None` if we can serve them."""
    if (named := _named_for(spec, args)) and named not in DENSE_BACKENDS:
        return not_extended(named)
    if spec.dim != spec.v_dim and not spec.mla:
        return lacking_feature(UNEQUAL_WIDTHS)
    return None


def _stock_kernel(spec: DenseSpec, model: DenseModel, server: ServerConfig) -> str:
    """Return the kernel that vLLM would run for the spec, by the name that tuned tables give it."""
    named = _named_for(spec, server.server_args) or _default_backend(spec, model, server)
    if named in TRITON_BACKENDS:
        return TRITON
    if named == "FLASHMLA":
        return "flashmla"
    if named == "FLASHINFER":
        return "xqa" if spec.dim <= WIDE_DIM else "flashinfer"
    if server.gpu.architecture != SM90:
        return "fa2"
    return "fa4" if model.model_type.startswith("gemma4") else "fa3"


def _default_backend(spec: DenseSpec, model: DenseModel, server: ServerConfig) -> str:
    on_sm90 = server.gpu.architecture == SM90
    if spec.mla:
        return "TRITON_MLA" if not on_sm90 else "FLASHMLA" if spec.fp8 else "FLASH_ATTN_MLA"
    if on_sm90:
        return "FLASHINFER" if server.server_args.kv_cache_dtype == "fp8_e5m2" else "FLASH_ATTN"
    if _is_prefix_lm(model, server) or model.model_type.startswith("gemma4"):
        return "TRITON_ATTN"
    # FlashAttention 2 takes neither an FP8 cache nor sinks.
    return "FLASHINFER" if spec.fp8 or model.model_type == "gpt_oss" else "FLASH_ATTN"


def _is_prefix_lm(model: DenseModel, server: ServerConfig) -> bool:
    """Return whether vLLM would let a prompt's image tokens attend in both directions."""
    config = server.checkpoint.config
    if server.server_args.language_model_only and text_only_mode_is_causal():
        return False
    if config.is_mm_prefix_lm is not None:
        return bool(config.is_mm_prefix_lm)
    return (config.model_type or model.model_type) in PREFIX_LM_TYPES


class VllmPredictor:
    """The `Predictor` for vLLM."""

    tested_releases = TESTED_RELEASES
    plugin_group, plugins_variable = "vllm.general_plugins", "VLLM_PLUGINS"
    predict_dense = staticmethod(predict_dense)
    predict_sparse = staticmethod(predict_sparse)

    def loads_plugin(self, listed: str) -> bool:
        return NAME in listed.split(",")  # vLLM strips no spaces.

    def is_flagged(self, server_args: argparse.Namespace) -> bool:
        return is_wavefill(backend_of(server_args))

    def add_flag(self, server_args: argparse.Namespace) -> None:
        """Do nothing. Our flag replaces any other backend, so no prediction depends on it."""

    def why_idle(self, server_args: argparse.Namespace) -> None:
        return None

    def require_flag_to_arrive(self, server_args: argparse.Namespace) -> None:
        if server_args.attention_backend and server_args.attention_config.get("backend"):
            raise BadInput(f"vLLM refuses {FLAG} beside a backend in --attention-config: give one")

    def require_mode(self, server_args: argparse.Namespace, environment: Mapping[str, str]) -> None:
        require_served_mode(
            worker_class=server_args.worker_cls,
            batch_invariant=bool(environment.get("VLLM_BATCH_INVARIANT", "").strip("0 ")),
            prefill_ranks=server_args.prefill_context_parallel_size,
            microbatches=server_args.enable_dbo or server_args.ubatch_size > 1,
        )  # fmt: skip
