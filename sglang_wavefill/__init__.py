"""Wave-aware decode attention for SGLang and vLLM.

Every engine process imports this package, so the public names load on first use.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .decode.dense.functions import gqa_decode, mla_decode
    from .decode.indexer.function import indexer_logits
    from .decode.sparse.function import sparse_decode
    from .kernels.sparse.cache import SparseCache
    from .planner.occupancy import waves

__version__ = "0.1.0"
__all__ = ["SparseCache", "gqa_decode", "indexer_logits", "mla_decode", "sparse_decode", "waves"]

_HOMES = {
    "SparseCache": ".kernels.sparse.cache",
    "gqa_decode": ".decode.dense.functions",
    "indexer_logits": ".decode.indexer.function",
    "mla_decode": ".decode.dense.functions",
    "sparse_decode": ".decode.sparse.function",
    "waves": ".planner.occupancy",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_HOMES[name], __name__), name)
