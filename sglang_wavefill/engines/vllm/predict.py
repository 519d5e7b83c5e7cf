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
from sglang_wavefill.errors import BadInput, CannotTell, Unsupported
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.stock_backends import VLLM_TRITON, vllm_backend, vllm_kernel
from sglang_wavefill.ops.dense.spec import DenseSpec, index_list_bytes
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

# Of the known families, these let an image's tokens attend to each other in both directions.
PREFIX_LM_TYPES = ("gemma3", "gemma4")


def predict_dense(model: DenseModel, server: ServerConfig, report: CheckReport) -> None:
    """Add a dense model's routes to `report`, by the checks that `install_dense` makes."""
    config, server_args = server.checkpoint.config, server.server_args
    masks = (
        config.is_encoder_decoder, config.is_diffusion, config.rswa_window,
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
    if VLLM_TRITON in kernels.values() and not mla:
        _require_unfused_output(server)
    elif VLLM_TRITON in kernels.values() and tokens > 1 and not triton_mla_decodes_drafts():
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
    args, sm = server.server_args, server.gpu.architecture
    e5m2, prefix_lm = args.kv_cache_dtype == "fp8_e5m2", _is_prefix_lm(model, server)
    backend = _named_for(spec, args) or vllm_backend(model.model_type, spec, e5m2, sm, prefix_lm)
    return vllm_kernel(backend, model.model_type, spec, sm)


def _require_unfused_output(server: ServerConfig) -> None:
    """Raise `CannotTell` if vLLM may ask Triton's layers for an FP8 result, which we lack."""
    passes = server.server_args.compilation_config.get("pass_config")
    if (
        isinstance(passes, dict)
        and passes.get("fuse_attn_quant")
        and server.checkpoint.quantisation
    ):
        raise CannotTell(
            "fuse_attn_quant sends Triton's layers to stock wherever the next projection takes "
            "FP8 with a static scale, which only the loaded model shows. Turn it off"
        )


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
