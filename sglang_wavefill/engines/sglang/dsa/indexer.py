"""Where a DSA model's indexer scores its keys.

The indexer is a module of the model, which draft models and other backends use too. So our backend
marks the metadata of the steps that it serves, and a wrapper on the module's class reads the mark.
"""

from collections.abc import Callable
from functools import cache, partial, wraps
from typing import Any

from sglang.srt.layers.attention.dsa import dsa_indexer
from torch import Tensor

from ..sparse.indexers import StockForm, indexer_of, require_plain_indexer
from ..sparse.scoring import CallSite, Operands, Scoring

MARK = "_wavefill_scoring"
# This is above the releases' choice of kernel, and above their cutting of large batches.
SCORES = "deepgemm_paged_mqa_logits_split"


def find_indexer(stock: Any, runner: Any) -> CallSite:
    require_plain_indexer(fp4=getattr(stock, "dsa_fp4_index_k", False))
    modules = [each for each in runner.model.modules() if hasattr(each, "_get_topk_paged")]
    if {type(each) for each in modules} != {dsa_indexer.Indexer}:
        raise StockForm("this rank's layers do not use SGLang's plain DSA indexer")
    _wrap_indexer()
    return CallSite(dsa_indexer, SCORES, _operands, indexer_of(modules[0].n_heads, ratio=1))


def mark(metadata: Any, scoring: Scoring) -> None:
    object.__setattr__(metadata, MARK, scoring)  # It is frozen, but made anew for each layer.


@cache
def _wrap_indexer() -> None:
    stock = dsa_indexer.Indexer._get_topk_paged

    @wraps(stock)
    def top_k(
        self: Any, forward_batch: Any, layer_id: int, q: Tensor, weights: Tensor, metadata: Any
    ) -> Any:
        indexer = partial(stock, self, forward_batch, layer_id, q, weights, metadata)
        scoring = getattr(metadata, MARK, None)
        return scoring.run(indexer, forward_batch) if scoring else indexer()

    dsa_indexer.Indexer._get_topk_paged = top_k


def _operands(
    _kernel: Callable[..., Tensor], q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor,
    page_table: Tensor, _schedule: Any, columns: int, *, q_offset: int,
) -> Operands:  # fmt: skip
    """Rows from `q_offset` on are padding."""
    return Operands(q[:q_offset], pages, weights[:q_offset], lengths, page_table, columns)
