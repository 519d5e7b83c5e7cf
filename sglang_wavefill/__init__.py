"""Wave-aware decode attention for SGLang and vLLM.

Every engine process imports this package, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from sglang_wavefill.ops.dense.api import gqa_decode, mla_decode
    from sglang_wavefill.ops.indexer.api import indexer_logits
    from sglang_wavefill.ops.sparse.api import sparse_decode
    from sglang_wavefill.ops.sparse.cache import SparseCache
    from sglang_wavefill.planner.waves import waves

__version__ = "0.1.0"
__all__ = ["SparseCache", "gqa_decode", "indexer_logits", "mla_decode", "sparse_decode", "waves"]

_HOMES = {
    "SparseCache": ".ops.sparse.cache",
    "gqa_decode": ".ops.dense.api",
    "indexer_logits": ".ops.indexer.api",
    "mla_decode": ".ops.dense.api",
    "sparse_decode": ".ops.sparse.api",
    "waves": ".planner.waves",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
