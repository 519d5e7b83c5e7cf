"""Predicts for `wavefill check` what a vLLM server would run."""

import argparse
from collections.abc import Mapping

from sglang_wavefill.engines.common.args import FLAG, installed_release
from sglang_wavefill.engines.common.predict import (
    V4_CACHE,
    Findings,
    Prospect,
    Scoring,
    dense_layers,
    require_bfloat16,
    require_plain_layers,
    require_v4_cache,
    route_dense,
    route_sparse,
    shapes_may_be_unserved,
)
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.sparse import SparseModel, V4Model
from sglang_wavefill.ops.dense.spec import index_list_bytes
from sglang_wavefill.planner.devices import SM90
from sglang_wavefill.planner.plan import Route

from .args import (
    SWITCHES,
    backend_of,
    captured_batches,
    is_wavefill,
    most_requests,
    positive,
    speculation,
    usual_sizes,
)
from .support import (
    DSA_UNSERVED,
    FP8_CACHES,
    NAME,
    STOCK_INDEXER,
    TESTED_RELEASES,
    is_fp8,
    require_dense_mode,
    require_room_for_lists,
    require_served_mode,
)

# An image's tokens attend to each other, in both directions.
PREFIX_LM_TYPES = ("bagel", "gemma3", "molmo2", "moondream3", "paligemma", "shieldgemma2", "umm")


def foresee_dense(model: DenseModel, prospect: Prospect, found: Findings) -> None:
    config, served = prospect.checkpoint.config, prospect.served
    masks = (
        config.is_encoder_decoder, config.canvas_length, config.rswa_window,
        served.attention_config.get("use_non_causal"), _is_prefix_lm(model, prospect),
    )  # fmt: skip
    require_dense_mode(
        speculative=bool(speculation(served)), fast_prefill=served.kv_sharing_fast_prefill,
        special_mask=any(masks),
    )  # fmt: skip
    require_plain_layers(model, prospect)
    if config.uses_alibi:
        raise Unsupported("the model has layers with ALiBi")
    sharers, fp8 = served.tensor_parallel_size, is_fp8(served.kv_cache_dtype)
    layers = dense_layers(model, prospect, found, sharers=sharers, fp8=fp8)
    requests = most_requests(served)
    if context := served.max_model_len or config.max_position_embeddings:
        require_room_for_lists(requests, max(layer.keys_at(context) for layer in layers))

    graphed = max(captured_batches(served), default=0)
    triton = layers[0].mla and prospect.gpu.architecture != SM90
    route_dense(layers, prospect, found, most_requests=requests, stock_is_triton=triton)
    if context:
        found.index_list_bytes = index_list_bytes(layers, graphed, context)


def _is_prefix_lm(model: DenseModel, prospect: Prospect) -> bool:
    config = prospect.checkpoint.config
    if prospect.served.language_model_only and installed_release("vllm") != "0.26.0":
        return False
    if config.is_mm_prefix_lm is not None:
        return bool(config.is_mm_prefix_lm)
    return (config.model_type or model.model_type) in PREFIX_LM_TYPES


def foresee_sparse(model: SparseModel, prospect: Prospect, found: Findings) -> None:
    if not isinstance(model, V4Model):
        raise Unsupported(DSA_UNSERVED)
    served = prospect.served
    # vLLM narrows a float32 checkpoint, unless it is told not to.
    stored = "float16" if prospect.checkpoint.config.dtype == "float16" else "bfloat16"
    require_bfloat16(stored if served.dtype == "auto" else served.dtype)
    require_v4_cache(served.kv_cache_dtype, packed=("auto", "fp8_ds_mla", *FP8_CACHES))
    with shapes_may_be_unserved():
        layers = model.layers(served.tensor_parallel_size, served.max_model_len)
    tokens = _verified_tokens(served, found)
    batches = captured_batches(served, tokens) or usual_sizes(most_requests(served))
    indexed = batches if model.index_ratio in model.compress_ratios else ()
    scoring = Scoring(dict.fromkeys(indexed, Route(False, STOCK_INDEXER)))
    route_sparse(
        layers, prospect, found, cache=V4_CACHE, batches=batches, tokens=tokens,
        score=lambda _: scoring,
    )  # fmt: skip


def _verified_tokens(served: argparse.Namespace, found: Findings) -> int:
    """vLLM's count leaves out the token that the drafts follow."""
    if not (options := speculation(served)):
        return 1
    if (drafts := options.get("num_speculative_tokens")) is None:
        found.warnings.append(
            "speculation is checked at one draft token. For its own routes, give "
            "num_speculative_tokens"
        )
        return 2
    return 1 + positive(drafts, "num_speculative_tokens")


class VllmForesight:
    tested_releases, switches = TESTED_RELEASES, SWITCHES
    unread_options = "config", "hf_config_path", "hf_overrides"
    plugin_group, plugins_variable = "vllm.general_plugins", "VLLM_PLUGINS"
    model_option = "--model"
    dense, sparse = staticmethod(foresee_dense), staticmethod(foresee_sparse)

    def loads_plugin(self, listed: str) -> bool:
        return NAME in listed.split(",")  # vLLM strips no spaces.

    def is_flagged(self, served: argparse.Namespace) -> bool:
        return is_wavefill(backend_of(served))

    def add_flag(self, served: argparse.Namespace) -> None:
        """It replaces any other backend, so nothing that is foreseen depends on it."""

    def why_idle(self, served: argparse.Namespace) -> None:
        return None

    def require_flag_to_arrive(self, served: argparse.Namespace) -> None:
        if served.attention_backend and served.attention_config.get("backend"):
            raise BadInput(f"vLLM refuses {FLAG} beside a backend in --attention-config: give one")

    def require_mode(self, served: argparse.Namespace, environment: Mapping[str, str]) -> None:
        sharers = served.decode_context_parallel_size * served.prefill_context_parallel_size
        require_served_mode(
            worker_class=served.worker_cls,
            batch_invariant=bool(environment.get("VLLM_BATCH_INVARIANT", "").strip("0 ")),
            context_parallel=sharers > 1, microbatches=served.enable_dbo or served.ubatch_size > 1,
        )  # fmt: skip
