"""The modes in which we serve sparse models in vLLM. It imports neither torch nor vLLM."""

from collections.abc import Mapping
from typing import Any, NoReturn

from sglang_wavefill.engines.common.indexer_routes import KeepStockIndexer, indexer_specs
from sglang_wavefill.errors import Unsupported, refuse_modes
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import Architecture
from sglang_wavefill.race.indexer import IndexerRace, indexer_races, scored_together
from sglang_wavefill.race.sparse import raced_rows

from .support import VARYING_DRAFTS, not_extended

# Other models with an indexer have sinks, windows or pooled keys, in layers of their own.
DSA_ARCHITECTURES = ("DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM")
DSA_BACKENDS = ("FLASH_ATTN_MLA_SPARSE", "FLASHMLA_SPARSE", "FLASHINFER_MLA_SPARSE_SM120")
PACKED_FP8, BF16_CACHES = "fp8_ds_mla", ("auto", "bfloat16")


def require_dsa_mode(architecture: str, attention_config: Mapping[str, Any]) -> None:
    """Raise `Unsupported` for a DSA model, or a mode of the server, that we do not serve."""
    refuse_modes({
        f"the sparse attention of {architecture}": architecture not in DSA_ARCHITECTURES,
        "HiSparse": attention_config.get("hisparse_config") is not None,
    })  # fmt: skip


def has_fp8_rows(backend: str, kv_cache_dtype: str) -> bool:
    """Return whether a DSA layer's rows are FP8 rather than bf16. Others raise `Unsupported`."""
    if backend not in DSA_BACKENDS:
        raise Unsupported(not_extended(backend))
    if kv_cache_dtype not in (PACKED_FP8, *BF16_CACHES):
        raise Unsupported(f"the KV cache is {kv_cache_dtype}, not {PACKED_FP8} or bfloat16")
    return kv_cache_dtype == PACKED_FP8


def keep_v41s_indexer() -> NoReturn:
    raise KeepStockIndexer("V4.1 chooses its keys in two stages, on kernels of its own")


def served_indexers(
    indexer: IndexerSpec, tokens: int, sm: Architecture, *, attention_config: Mapping[str, Any],
    speculation: Mapping[str, Any], graph_mode: str, requests: int, context_limit: int,
) -> list[IndexerRace]:  # fmt: skip
    """Return a race for each of the indexer's shapes, where requests have up to `tokens` a step.

    Captured graphs run the last shape. Raises `KeepStockIndexer` for an indexer that stays stock.
    """
    option = attention_config.get
    if option("use_fp4_indexer_cache") or str(option("indexer_kv_dtype")).endswith("fp4"):
        raise KeepStockIndexer("its keys are FP4")
    if option("indexer_logits_dtype") == "bfloat16":
        raise KeepStockIndexer("its logits are bfloat16")
    rows = raced_rows(requests, tokens)
    together = tokens in scored_together(sm) and not speculation.get("enable_adaptive_verification")
    if not together and (graph_mode == "FULL" or any(map(speculation.get, VARYING_DRAFTS))):
        tokens = 1  # A replay may give a request another number of rows than the capture did.
    specs = indexer_specs(indexer, tokens)
    return indexer_races(specs, "vllm", "deepgemm", rows, context_limit, [tokens] * together)
