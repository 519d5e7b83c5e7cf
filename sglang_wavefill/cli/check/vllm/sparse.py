"""A V4 or DSA model in vLLM."""

import argparse

from ....engines.vllm.modes import DSA_UNSERVED, FP8_CACHES, STOCK_INDEXER
from ....errors import Unsupported
from ....planner.models import SparseModel, V4Model
from ....planner.routing import Route
from ....serving.vllm.ranks import (
    captured_batches,
    most_requests,
    positive,
    speculation,
    usual_sizes,
)
from ..findings import Findings
from ..prospect import Prospect, shapes_may_be_unserved
from ..sparse import V4_CACHE, Scoring, require_bfloat16, require_v4_cache, route_sparse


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
