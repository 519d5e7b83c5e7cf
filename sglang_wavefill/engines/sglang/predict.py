"""Predicts for `wavefill check` what an SGLang server would run."""

import argparse
from collections.abc import Mapping, Sequence
from functools import partial

from sglang_wavefill.engines.common.args import installed_release
from sglang_wavefill.engines.common.predict import (
    V4_CACHE,
    Findings,
    Prospect,
    Scoring,
    adaptive_warning,
    dense_layers,
    require_bfloat16,
    require_plain_layers,
    require_v4_cache,
    route_dense,
    route_sparse,
    shapes_may_be_unserved,
)
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.checkpoint import Checkpoint
from sglang_wavefill.models.dense import DenseModel
from sglang_wavefill.models.sparse import DsaModel, SparseModel, V4Model, dsa_is_fp8
from sglang_wavefill.ops.dense.spec import index_list_bytes
from sglang_wavefill.ops.indexer.config import default_tiling
from sglang_wavefill.ops.indexer.plan import choose_indexer_route
from sglang_wavefill.ops.indexer.spec import Indexer
from sglang_wavefill.ops.sparse.spec import Layer
from sglang_wavefill.planner.devices import SM90, Gpu
from sglang_wavefill.planner.overrides import Pins, indexer_pins_warning
from sglang_wavefill.planner.plan import Route
from sglang_wavefill.tables.lookup import Shelf

from .args import (
    SWITCHES,
    captured_batches,
    head_sharers,
    is_on,
    parse_serve_arguments,
    wavefill_flags,
    with_draft_defaults,
    with_sparse_context_parallelism,
)
from .support import (
    DENSE_NAMES,
    DSA_NAMES,
    IDLE,
    INDEXER_ALONE,
    NAME,
    TESTED_RELEASES,
    StockForm,
    dense_drafts,
    flag_obstacle,
    flagged_fields,
    never_decodes,
    require_dense_mode,
    require_dsa_mode,
    require_indexer_route,
    require_plain_architecture,
    require_plain_indexer,
    require_served_mode,
    require_verifying_backend,
    shapes_of,
)

FP8_CACHES, WIDE_CACHES = ("fp8_e4m3", "fp8_e5m2"), ("auto", "bf16", "bfloat16")


def foresee_dense(model: DenseModel, prospect: Prospect, found: Findings) -> None:
    config, served, gpu = prospect.checkpoint.config, prospect.served, prospect.gpu
    require_dense_mode(
        context_parallel=served.dcp_size > 1 or served.enable_prefill_cp,
        two_batch_overlap=served.enable_two_batch_overlap, diffusion=bool(served.dllm_algorithm),
        encoder_decoder=config.is_encoder_decoder, unified_memory=served.enable_unified_memory,
        megakernel=served.enable_nvidia_megakernel,
    )  # fmt: skip
    preset = "LlamaForCausalLM" if model.model_type == "llama" else ""
    require_plain_architecture(architecture := (config.architectures or [preset])[0])
    require_plain_layers(model, prospect)
    if served.kv_cache_dtype not in (*FP8_CACHES, *WIDE_CACHES):
        raise Unsupported(f"a KV cache in {served.kv_cache_dtype} is not served")
    if (named := served.attention_backend) not in (None, NAME, *DENSE_NAMES):
        raise Unsupported(f"we do not extend the {named} backend")
    default = (
        "fa3" if gpu.architecture == SM90 else "triton" if model.kv_lora_rank else "flashinfer"
    )
    stock = default if named in (None, NAME) else named
    speculation = with_draft_defaults(served, architecture)
    drafts = dense_drafts(speculation, served.prefill_attention_backend or stock, stock)
    if drafts and served.speculative_adaptive:
        found.warnings.append(adaptive_warning(drafts))
    with shapes_may_be_unserved():
        sharers, fp8 = head_sharers(served), served.kv_cache_dtype in FP8_CACHES
    layers = dense_layers(model, prospect, found, sharers=sharers, fp8=fp8, tokens=drafts or 1)
    if layers[0].mla and layers[0].fp8 and prospect.checkpoint.fp8_cache:
        found.warnings.append("an FP8 MLA cache stays on stock, unless its stored scales are all 1")

    most = captured_batches(served, is_v4=False)[-1]
    route_dense(layers, prospect, found, most_requests=most, stock_is_triton=stock == "triton")
    if context := served.context_length or config.max_position_embeddings:
        found.index_list_bytes = index_list_bytes(layers, most, context)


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


OVERLAP = "SGLANG_OPT_USE_MULTI_STREAM_OVERLAP"


def foresee_sparse(model: SparseModel, prospect: Prospect, found: Findings) -> None:
    gpu, environment, is_v4 = prospect.gpu, prospect.environment, isinstance(model, V4Model)
    if is_v4 and gpu.architecture != SM90 and is_on(environment, OVERLAP, default=True):
        found.warnings.append(
            f"on sm120, operators have cured V4's corrupt output under load with {OVERLAP}=0. "
            "That is SGLang's setting, and is the same with stock attention"
        )
    served = with_sparse_context_parallelism(with_draft_defaults(prospect.served, architecture=""))
    layers, cache = sparse_layers(model, prospect.checkpoint, served, gpu, environment)
    tokens, batches = _verified_tokens(served, found), captured_batches(served, is_v4)
    scoring = route_sparse(
        layers, prospect, found, cache=cache, batches=batches, tokens=tokens,
        score=partial(_scoring, model, prospect, batches, tokens),
    )  # fmt: skip
    if scoring.ours and (pins := prospect.settings.pins).of_indexer:
        _check_indexer_pins(scoring.ours, gpu, pins, found)


def _scoring(
    model: SparseModel, prospect: Prospect, batches: Sequence[int], tokens: int, shelf: Shelf
) -> Scoring:
    gpu, forced = prospect.gpu, prospect.settings.pins.force_ours
    try:
        if not (shapes := _indexers(model, prospect.served, tokens, gpu, prospect.environment)):
            return Scoring({})
        require_indexer_route(gpu, shapes, forced, shelf)
    except StockForm as error:
        return Scoring(dict.fromkeys(batches, Route(False, str(error))))
    own = shapes[-1]
    routes = {
        batch: choose_indexer_route(gpu, own, batch * tokens // own.tokens, forced, shelf)
        for batch in batches
    }
    return Scoring(routes, shapes, INDEXER_ALONE)


def _check_indexer_pins(indexers: Sequence[Indexer], gpu: Gpu, pins: Pins, found: Findings) -> None:
    found.warnings.append(indexer_pins_warning(pins))
    try:
        for indexer in indexers:
            default_tiling(indexer, gpu.architecture, pins)
    except BadInput as error:
        found.problems.append(f"the indexer would not be ours: {error}")


def _verified_tokens(served: argparse.Namespace, found: Findings) -> int:
    """Each is a row of attention, whichever algorithm drafted it."""
    if not (algorithm := served.speculative_algorithm):
        return 1
    if not (drafts := served.speculative_num_draft_tokens):
        found.warnings.append(
            f"{algorithm} is checked at one token to a request. "
            "For its own routes, give --speculative-num-draft-tokens"
        )
    elif served.speculative_adaptive:
        found.warnings.append(adaptive_warning(drafts))
    return int(drafts or 1)


def _indexers(
    model: SparseModel, served: argparse.Namespace, tokens: int, gpu: Gpu,
    environment: Mapping[str, str],
) -> list[Indexer]:  # fmt: skip
    """The last is the one that captured graphs run. Raises `StockForm` as the server does."""
    if isinstance(model, V4Model):
        if model.index_ratio not in model.compress_ratios:
            return []
        pytorch = _scores_in_pytorch(gpu, environment)
        require_plain_indexer(fp4=served.enable_deepseek_v4_fp4_indexer, pytorch=pytorch)
    ragged = environment.get("SGLANG_RAGGED_VERIFY_MODE") == "compact"
    try:
        return shapes_of(model.indexer(), 1 if ragged else tokens)
    except BadInput as error:
        raise StockForm(str(error).removeprefix("--model: ")) from None


def _scores_in_pytorch(gpu: Gpu, environment: Mapping[str, str]) -> bool:
    """On sm120 both variables are on by default. SGLang 0.5.17 insists on that."""
    on_sm120 = gpu.architecture != SM90
    tilelang = is_on(environment, "SGLANG_OPT_USE_TILELANG_INDEXER", default=on_sm120)
    pytorch = is_on(environment, "SGLANG_FP8_PAGED_MQA_LOGITS_TORCH", default=on_sm120)
    insists = on_sm120 and installed_release("sglang") == "0.5.17"
    return pytorch and not tilelang and not insists


class SglangForesight:
    tested_releases, switches = TESTED_RELEASES, SWITCHES
    unread_options = "config", "json_model_override_args"
    plugin_group, plugins_variable = "sglang.srt.plugins", "SGLANG_PLUGINS"
    model_option = "--model-path"
    dense, sparse = staticmethod(foresee_dense), staticmethod(foresee_sparse)

    def loads_plugin(self, listed: str) -> bool:
        plugins = [name.strip() for name in listed.split(",")]
        return NAME in plugins or not any(plugins)

    def is_flagged(self, served: argparse.Namespace) -> bool:
        try:
            return bool(flagged_fields(served))
        except BadInput as error:
            raise Unsupported(str(error)) from None

    def add_flag(self, served: argparse.Namespace) -> None:
        added = parse_serve_arguments(wavefill_flags(served))
        vars(served).update(dict.fromkeys(flagged_fields(added), NAME))

    def why_idle(self, served: argparse.Namespace) -> str | None:
        return IDLE if never_decodes(served) else None

    def require_flag_to_arrive(self, served: argparse.Namespace) -> None:
        if obstacle := flag_obstacle(served):
            raise Unsupported(obstacle)

    def require_mode(self, served: argparse.Namespace, environment: Mapping[str, str]) -> None:
        if environment.get("SGLANG_PLATFORM"):
            raise Unsupported("with SGLANG_PLATFORM set, SGLang does not load our plugin")
        require_served_mode(served)
