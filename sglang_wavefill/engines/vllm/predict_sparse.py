"""Predicts for `wavefill check` what a vLLM server of a sparse model would run."""

from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.predict import (
    V4_CACHE,
    IndexerRoutes,
    ServerConfig,
    bad_shapes_as_unsupported,
    require_bfloat16,
    require_v4_cache,
    route_sparse,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.models.sparse import SparseModel, V4Model
from sglang_wavefill.planner.plan import Route

from .defaults import (
    captured_batches,
    default_graph_sizes,
    max_requests,
    verified_tokens,
)
from .support import (
    FP8_CACHES,
)
from .support_sparse import DSA_UNSERVED, STOCK_INDEXER


def predict_sparse(model: SparseModel, server: ServerConfig, report: CheckReport) -> None:
    """Add a V4 model's routes to `report`, by the checks that `install_v4` makes."""
    if not isinstance(model, V4Model):
        raise Unsupported(DSA_UNSERVED)
    server_args = server.server_args
    # vLLM narrows a float32 checkpoint, unless it is told not to.
    stored = "float16" if server.checkpoint.config.dtype == "float16" else "bfloat16"
    require_bfloat16(stored if server_args.dtype == "auto" else server_args.dtype)
    require_v4_cache(server_args.kv_cache_dtype, packed=("auto", "fp8_ds_mla", *FP8_CACHES))
    with bad_shapes_as_unsupported():
        specs = model.specs(server_args.tensor_parallel_size, server_args.max_model_len)
    tokens = verified_tokens(server_args, report)
    batches = captured_batches(server_args, tokens) or default_graph_sizes(
        max_requests(server_args)
    )
    indexed = batches if model.index_ratio in model.compress_ratios else ()
    indexer_routes = IndexerRoutes(dict.fromkeys(indexed, Route(False, STOCK_INDEXER)))
    route_sparse(
        specs, server, report, cache=V4_CACHE, batches=batches, tokens=tokens,
        route_indexer=lambda _: indexer_routes,
    )  # fmt: skip
