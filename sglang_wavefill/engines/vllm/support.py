"""The releases and modes of vLLM that we support, and the names that our parts of it share.

`wavefill check` asks here too, so this module imports neither torch nor vLLM.
"""

import re

from sglang_wavefill.errors import Unsupported, refuse_modes
from sglang_wavefill.ops.dense.spec import MAX_ENTRIES
from sglang_wavefill.planner.plan import MAX_TOKENS

TESTED_RELEASES = ("0.26.0", "0.35.0", "0.36.0")
STATUS_PATH = "/v1/wavefill"  # vLLM asks for its API key only under /v1.
STATUS_ARGUMENT = "wavefill_status"
"""The key in `vllm_xargs` that asks for the status, where the front end lacks that path."""
LAUNCHER_STATUS = "WAVEFILL_LAUNCHER_STATUS"
"""The variable in which a launcher that has our flag passes its status to its engine cores."""
WORKER = f"{__package__}.worker.WavefillWorker"
STOCK_WORKERS = ("auto", "vllm.v1.worker.gpu_worker.Worker")
HALF_CACHES, FP8_CACHES = ("auto", "float16", "bfloat16"), ("fp8", "fp8_e4m3", "fp8_e5m2")
DENSE_BACKENDS = {
    "TRITON_ATTN": "TritonAttentionBackend", "TRITON_MLA": "TritonMLABackend",
    "FLASH_ATTN": "FlashAttentionBackend", "FLASH_ATTN_MLA": "FlashAttnMLABackend",
    "FLASHINFER": "FlashInferBackend", "FLASHMLA": "FlashMLABackend",
    "TRITON_FLASH_ATTN": "TritonFlashAttentionBackend",
}  # fmt: skip
"""The backends that we extend, with their classes. A subclass may lay out its cache otherwise."""
TRITON_BACKENDS = ("TRITON_ATTN", "TRITON_MLA")
VARYING_DRAFTS = ("num_speculative_tokens_per_batch_size", "enable_adaptive_verification")
"""The fields of the speculative config that make steps differ in their drafts."""
UNEQUAL_WIDTHS = "values of another width than their keys"
LOG_PREFIX = re.compile(r"^(\x1b\[[\d;]*m|\(\w+ pid=\d+\) ?)*(ERROR [\d :-]+\[\S+\] )?")


def require_served_mode(
    *, worker_class: object, batch_invariant: bool, prefill_ranks: int, microbatches: bool
) -> None:
    """Raise `Unsupported` for a server mode in which we serve no model."""
    if worker_class not in STOCK_WORKERS:
        raise Unsupported(f"vLLM's worker is {worker_class}, and we extend only its GPU worker")
    if batch_invariant:
        raise Unsupported("VLLM_BATCH_INVARIANT needs bits that do not depend on the batch")
    refuse_modes({
        "prefill context parallelism": prefill_ranks > 1, "dual batch overlap": microbatches,
    })  # fmt: skip


def require_served_sharding(ranks: int, *, sparse: bool, mla: bool, speculates: bool) -> None:
    """Raise `Unsupported` for a server whose `ranks` share out keys in a way that we lack."""
    if ranks > 1:
        refuse_modes({
            "decode context parallelism of a sparse model": sparse,
            # Stock's GQA joins the ranks' results inside its `forward`, which we replace whole.
            "decode context parallelism without MLA": not mla,
            # A verify's mask counts back from a request's end, and a rank holds only some of that.
            "decode context parallelism with speculative decoding": speculates,
        })  # fmt: skip


def require_dense_mode(*, fast_prefill: bool, special_mask: bool) -> None:
    """Raise `Unsupported` for a server mode in which we serve no dense model."""
    refuse_modes({
        "--kv-sharing-fast-prefill": fast_prefill,
        "a model whose mask is not simply causal": special_mask,
    })  # fmt: skip


def dense_tokens(drafts: int, *, varying: bool, prefix_lm: bool) -> int:
    """Return the tokens of each request in a dense model's step: its `drafts`, and one more.

    Raises `Unsupported` for speculation that we do not serve.
    """
    if not drafts:
        return 1
    refuse_modes({
        "speculative decoding with a varying number of drafts": varying,
        # A prompt's last few tokens would pass for drafts, but an image's see each other.
        "speculative decoding of a model whose images attend both ways": prefix_lm,
    })  # fmt: skip
    if drafts >= MAX_TOKENS:
        raise Unsupported(f"{drafts} speculative tokens are past the limit of {MAX_TOKENS - 1}")
    return drafts + 1


def lacking_feature(feature: str) -> str:
    """Return the reason for which the layers that have `feature` stay stock."""
    return f"the model has layers with {feature}"


def not_extended(backend: str) -> str:
    """Return the reason for which the layers that vLLM gives to `backend` stay stock."""
    return f"vLLM chooses {backend}, which we do not extend"


def drafts_are_prefill(backend: str) -> Unsupported:
    """Return the refusal of an MLA backend that sends drafts down its prefill path, past us."""
    return Unsupported(f"this vLLM's {backend} verifies drafts as prefill")


def is_fp8(kv_cache_dtype: str) -> bool:
    """Return whether a dense KV cache is FP8.

    Raises `Unsupported` for a type that we cannot read.
    """
    if kv_cache_dtype not in (*HALF_CACHES, *FP8_CACHES):
        raise Unsupported(f"a KV cache in {kv_cache_dtype} is not served")
    return kv_cache_dtype in FP8_CACHES


def require_lists_to_fit(requests: int, keys: int) -> None:
    """Raise `Unsupported` if `requests` of `keys` keys each would overflow the index lists."""
    if requests * keys > MAX_ENTRIES:
        raise Unsupported(
            f"{requests} requests of {keys} keys are more than {MAX_ENTRIES} in all: "
            "lower --max-num-seqs or --max-model-len"
        )
