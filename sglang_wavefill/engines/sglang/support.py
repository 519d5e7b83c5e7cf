"""The releases, server modes and indexers of SGLang that we support.

The server and `wavefill check` both ask here, so this module imports neither torch nor SGLang.
"""

from typing import Any

from sglang_wavefill.engines.common.args import NAME
from sglang_wavefill.engines.common.indexer_routes import KeepStockIndexer
from sglang_wavefill.errors import BadInput, Unsupported, refuse_modes
from sglang_wavefill.planner.plan import MAX_TOKENS

from .compat import may_switch_role

TESTED_RELEASES = ("0.5.17", "0.5.18", "0.5.19", "0.5.20", "0.5.21", "0.5.22", "0.5.23", "1.0.1")
V4_NAMES = ("dsv4", "compressed")  # V4 has one backend, so naming it chooses nothing.
DSA_NAMES = ("dsa", "nsa")
DSA_SUB_BACKENDS = ("fa3", "flashinfer_sparse_mla", "flashmla_kv", "flashmla_sparse", "tilelang")
DENSE_NAMES = ("fa3", "flashinfer", "flashmla", "triton")
# These models read the stock backend's decode metadata themselves, add to its scores, or choose
# their own blocks of keys.
SPECIAL_ARCHITECTURES = ("Inkling", "Dots3", "MuseSpark", "MuseGlimmer", "MiniCPMSALA", "MiniMaxM3")
# These algorithms share EAGLE's verify step. NEXTN is an alias of EAGLE or of FROZEN_KV_MTP.
EAGLE_FAMILY = ("EAGLE", "EAGLE3", "NEXTN", "STANDALONE", "FROZEN_KV_MTP")
FLAG_FIELDS = ("attention_backend", "decode_attention_backend")

# The server's log and `wavefill check` both give these reasons.
IDLE = "a prefill server does not decode"
ON_RAY = "SGLang's Ray workers load no plugins"
SKIPPED_INDEXER = "on a dense backend SGLang skips the indexer, so every key is attended"


def flagged_fields(args: Any) -> list[str]:
    """Return the fields of SGLang's arguments that name wavefill."""
    if args.prefill_attention_backend == NAME:
        raise BadInput("wavefill does not serve prefill: use --attention-backend wavefill")
    return [field for field in FLAG_FIELDS if getattr(args, field) == NAME]


def flag_obstacle(args: Any) -> str | None:
    """Return why our flag would never reach the process that decodes, or `None` if it would."""
    if getattr(args, "use_ray", False):
        return ON_RAY
    if args.decode_attention_backend not in (None, NAME, *V4_NAMES):
        return f"--decode-attention-backend {args.decode_attention_backend} takes precedence"
    return None


def never_decodes(args: Any) -> bool:
    """Return whether the server is the prefill half of a disaggregated pair, for good."""
    return args.disaggregation_mode == "prefill" and not may_switch_role(args)


def is_served(forward_batch: Any) -> bool:
    """Return whether a V4 or DSA step decodes or verifies.

    A verified token has index lists of its own, so it is attended as a decoded one is.
    """
    mode = forward_batch.forward_mode
    return bool(mode.is_decode() or mode.is_target_verify())


def require_served_mode(args: Any) -> None:
    """Raise `Unsupported` for a server mode in which we serve no model."""
    if args.enable_deterministic_inference or args.rl_on_policy_target:
        raise Unsupported("deterministic inference needs bits that do not depend on the batch")


def dense_drafts(args: Any, prefill: str | None, decode: str | None) -> int:
    """Return the tokens of each request that a dense model verifies at once, or 0 if it decodes.

    `args` has SGLang's defaults filled in. `prefill` and `decode` name its backends. Raises
    `Unsupported` for speculation that we do not serve.
    """
    if not (algorithm := args.speculative_algorithm):
        return 0
    if algorithm not in EAGLE_FAMILY:
        raise Unsupported(
            f"speculative decoding with {algorithm} is not served, only EAGLE, MTP and STANDALONE"
        )
    if (topk := args.speculative_eagle_topk) != 1:
        raise Unsupported(
            f"speculative decoding with top-k {topk or 'unset'} drafts a tree, and only a chain is "
            "served: use --speculative-eagle-topk 1"
        )
    if (drafts := int(args.speculative_num_draft_tokens)) > MAX_TOKENS:
        raise Unsupported(f"{drafts} speculative draft tokens are past the limit of {MAX_TOKENS}")
    require_verifying_backend(args, prefill, decode)
    return drafts


def require_verifying_backend(args: Any, prefill: str | None, decode: str | None) -> None:
    """Raise `Unsupported` if drafts are verified on the prefill backend, which we do not extend."""
    on_prefill = prefill != decode and args.speculative_attention_mode != "decode"
    if args.speculative_algorithm and on_prefill:
        raise Unsupported(
            f"speculative decoding verifies on the prefill backend, {prefill}: "
            "use --speculative-attention-mode decode"
        )


def require_supported_architecture(architecture: str) -> None:
    """Raise `Unsupported` for a model that needs more of its backend than attention."""
    if architecture.startswith(SPECIAL_ARCHITECTURES):
        raise Unsupported(f"{architecture} needs more of its backend than plain attention")


def require_dense_mode(
    *, context_parallel: bool, two_batch_overlap: bool, diffusion: bool, encoder_decoder: bool,
    unified_memory: bool, megakernel: bool,
) -> None:  # fmt: skip
    """Raise `Unsupported` for a server mode in which we serve no dense model."""
    modes = {
        "context parallelism": context_parallel,
        "two-batch overlap": two_batch_overlap,
        "a diffusion language model": diffusion,
        "an encoder-decoder model": encoder_decoder,
        "unified KV memory": unified_memory,
        "the NVIDIA megakernel": megakernel,
    }
    refuse_modes(modes)


def require_dsa_mode(
    sub_backend: str, *, pooled_indexer: bool, context_parallel: bool, hisparse: bool, sinks: bool,
    ue8m0_scales: bool, unfused_flashinfer_top_k: bool,
) -> None:  # fmt: skip
    """Raise `Unsupported` for a server mode in which we serve no DSA model."""
    modes = {
        f"--dsa-decode-backend {sub_backend}": sub_backend not in DSA_SUB_BACKENDS,
        "a pooled indexer": pooled_indexer,
        "decode context parallelism": context_parallel,
        "HiSparse": hisparse,
        "DSA with sinks": sinks,
        "a cache with UE8M0 scales": ue8m0_scales,
        # It does not sort, so a short request's slots may lie anywhere in its list.
        "FlashInfer's unfused top-k": unfused_flashinfer_top_k,
    }
    refuse_modes(modes)


def require_plain_dsa_rows(*, fp8: bool) -> None:
    """Raise `Unsupported` unless a DSA model on a dense backend has the cache of a dense MLA."""
    if fp8:
        raise Unsupported(
            "on a dense backend, a DSA model's FP8 cache is not served: use --kv-cache-dtype bf16"
        )


def require_block_mode(args: Any) -> None:
    """Raise `Unsupported` for a server mode in which V4 keeps the stock block around attention."""
    modes = {
        "LoRA": args.enable_lora or args.lora_paths,
        "torch.compile": args.enable_torch_compile,
        "two-batch overlap": args.enable_two_batch_overlap,
        "context parallelism": args.enable_prefill_cp or args.enable_cp_decode_attn_tp,
        "weight offloading": args.cpu_offload_gb or args.offload_group_size > 0,
        # Stock's hyper-connection then allocates with a collective, which the check must not run.
        "symmetric memory": args.enable_symm_mem,
        # A rank that joined later could not take part in the ranks' agreement.
        "elastic expert parallelism": args.elastic_ep_backend,
    }
    refuse_modes(modes)


def require_supported_indexer(*, fp4: bool, pytorch: bool = False) -> None:
    """Raise `KeepStockIndexer` for an indexer that we do not replace."""
    if fp4:
        raise KeepStockIndexer("its keys are FP4")
    if pytorch:
        raise KeepStockIndexer("SGLANG_FP8_PAGED_MQA_LOGITS_TORCH asks for the PyTorch one")
