"""Wave-aware decode attention for SGLang and vLLM.

Every engine process imports this package, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang_wavefill.ops.common.merge_states import merge_states
    from sglang_wavefill.ops.dense.decoder import DenseDecoder
    from sglang_wavefill.ops.dense.functions import gqa_decode, mla_decode
    from sglang_wavefill.ops.dense.spec import DenseSpec
    from sglang_wavefill.ops.indexer.functions import indexer_logits
    from sglang_wavefill.ops.indexer.scorer import IndexerScorer
    from sglang_wavefill.ops.indexer.spec import IndexerSpec
    from sglang_wavefill.ops.sparse.cache import SparseCache
    from sglang_wavefill.ops.sparse.decoder import SparseDecoder
    from sglang_wavefill.ops.sparse.functions import pack_pages, sparse_decode
    from sglang_wavefill.ops.sparse.spec import SparseSpec
    from sglang_wavefill.planner.waves import waves

__version__ = "0.1.0"
__all__ = [
    "DenseDecoder",
    "DenseSpec",
    "IndexerScorer",
    "IndexerSpec",
    "SparseCache",
    "SparseDecoder",
    "SparseSpec",
    "gqa_decode",
    "indexer_logits",
    "merge_states",
    "mla_decode",
    "pack_pages",
    "sparse_decode",
    "waves",
]

_HOMES = {
    "DenseDecoder": ".ops.dense.decoder",
    "DenseSpec": ".ops.dense.spec",
    "IndexerScorer": ".ops.indexer.scorer",
    "IndexerSpec": ".ops.indexer.spec",
    "SparseCache": ".ops.sparse.cache",
    "SparseDecoder": ".ops.sparse.decoder",
    "SparseSpec": ".ops.sparse.spec",
    "gqa_decode": ".ops.dense.functions",
    "indexer_logits": ".ops.indexer.functions",
    "merge_states": ".ops.common.merge_states",
    "mla_decode": ".ops.dense.functions",
    "pack_pages": ".ops.sparse.functions",
    "sparse_decode": ".ops.sparse.functions",
    "waves": ".planner.waves",
}


if not TYPE_CHECKING:  # A type checker that saw this would accept any misspelt name.

    def __getattr__(name: str) -> Any:
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_HOMES[name], __name__), name)
