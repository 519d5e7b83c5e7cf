"""Predicts for `wavefill check` what a vLLM server would run.

Dense models are here, and V4 and DSA are in `predict_sparse`.
"""

import argparse
from collections.abc import Mapping

from sglang_wavefill.engines.common.args import FLAG, NAME
from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.predict import (
    ServerConfig,
    dense_specs,
    require_supported_layers,
    route_dense,
)
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.ops.dense.spec import index_list_bytes
from sglang_wavefill.planner.devices import SM90

from .args import backend_of, is_wavefill
from .compat import joins_backends_for_images, text_only_mode_is_causal, triton_mla_decodes_drafts
from .defaults import (
    captured_batches,
    max_requests,
    speculative_config,
    verified_tokens,
)
from .predict_sparse import predict_sparse
from .support import (
    TESTED_RELEASES,
    VARYING_DRAFTS,
    dense_tokens,
    drafts_are_prefill,
    is_fp8,
    require_dense_mode,
    require_lists_to_fit,
    require_served_mode,
)

# In these models an image's tokens attend to each other, in both directions.
PREFIX_LM_TYPES = (
    *("bagel", "gemma3", "gemma4", "molmo2", "molmo3", "moondream3"),
    *("paligemma", "shieldgemma2", "umm"),
)
PER_KIND = "backend_per_kind"


def predict_dense(model: DenseModel, server: ServerConfig, report: CheckReport) -> None:
    """Add a dense model's routes to `report`, by the checks that `install_dense` makes."""
    config, server_args = server.checkpoint.config, server.server_args
    masks = (
        config.is_encoder_decoder, config.canvas_length, config.rswa_window,
        server_args.attention_config.get("use_non_causal"),
    )  # fmt: skip
    require_dense_mode(fast_prefill=server_args.kv_sharing_fast_prefill, special_mask=any(masks))
    prefix_lm = _is_prefix_lm(model, server)
    tokens = dense_tokens(
        verified_tokens(server_args, report) - 1,
        varying=any(map(speculative_config(server_args).get, VARYING_DRAFTS)),
        prefix_lm=prefix_lm,
    )
    require_supported_layers(model, server)
    if config.uses_alibi:
        raise Unsupported("the model has layers with ALiBi")
    tp_size, fp8 = server_args.tensor_parallel_size, is_fp8(server_args.kv_cache_dtype)
    specs = dense_specs(model, server, report, tp_size=tp_size, fp8=fp8, tokens=tokens)
    chooses = server.gpu.architecture == SM90 and not server_args.attention_config.get(PER_KIND)
    if chooses and prefix_lm and joins_backends_for_images(specs[0].dim):
        raise Unsupported("vLLM would choose TritonFlashAttentionBackend, which we do not extend")
    requests = max_requests(server_args)
    if context := server_args.max_model_len or config.max_position_embeddings:
        require_lists_to_fit(requests, max(spec.keys_at(context) for spec in specs))

    graphed = max(captured_batches(server_args, tokens), default=0)
    triton = specs[0].mla and server.gpu.architecture != SM90
    if triton and tokens > 1 and not triton_mla_decodes_drafts():
        raise drafts_are_prefill("TritonMLABackend")
    route_dense(specs, server, report, max_requests=requests, stock_is_triton=triton)
    if context:
        report.index_list_bytes = index_list_bytes(specs, graphed, context)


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
        cp_size = (
            server_args.decode_context_parallel_size * server_args.prefill_context_parallel_size
        )
        require_served_mode(
            worker_class=server_args.worker_cls,
            batch_invariant=bool(environment.get("VLLM_BATCH_INVARIANT", "").strip("0 ")),
            context_parallel=cp_size > 1,
            microbatches=server_args.enable_dbo or server_args.ubatch_size > 1,
        )  # fmt: skip
