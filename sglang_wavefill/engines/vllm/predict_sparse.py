"""Predicts for `wavefill check` what vLLM would run for a V4 or DSA model, and its indexer."""

from functools import partial

from sglang_wavefill.engines.common.check_report import CheckReport
from sglang_wavefill.engines.common.indexer_routes import check_indexer_overrides, predict_indexer
from sglang_wavefill.engines.common.predict import ServerConfig, bad_shapes_as_unsupported
from sglang_wavefill.engines.common.predict_sparse import (
    V4_CACHE,
    Attention,
    require_bfloat16,
    require_v4_cache,
    route_sparse,
)
from sglang_wavefill.errors import BadInput, Unsupported
from sglang_wavefill.models.sparse import DsaModel, SparseModel, V4Model, V41Model
from sglang_wavefill.planner.devices import SM90
from sglang_wavefill.race.indexer import IndexerRace
from sglang_wavefill.race.sparse import dsa_kernel, sparse_races, v4_kernel, vllm_v41_kernel

from .compat import has_v41
from .defaults import (
    captured_batches,
    default_graph_sizes,
    max_requests,
    named_backend,
    speculative_config,
    verified_tokens,
)
from .support import FP8_CACHES, require_served_sharding
from .support_sparse import (
    BF16_CACHES,
    DSA_ARCHITECTURES,
    DSA_BACKENDS,
    PACKED_FP8,
    has_fp8_rows,
    keep_v41s_indexer,
    require_dsa_mode,
    served_indexers,
)

FLASH_ATTN, FLASHMLA, FLASHINFER_SM120 = DSA_BACKENDS
# These are the values of `--kv-cache-dtype` that each backend takes, and stores as packed FP8.
PACKED_BY = {FLASHMLA: ("fp8",), FLASHINFER_SM120: (*BF16_CACHES, "fp8", "fp8_e4m3")}


def predict_sparse(model: SparseModel, server: ServerConfig, report: CheckReport) -> None:
    """Add a sparse model's routes to `report`, by the checks that its backend makes at start."""
    server_args = server.server_args
    ranks = server_args.decode_context_parallel_size
    require_served_sharding(ranks, sparse=True, mla=True, speculates=False)
    # vLLM narrows a float32 checkpoint, unless it is told not to.
    stored = "float16" if server.checkpoint.config.dtype == "float16" else "bfloat16"
    require_bfloat16(stored if server_args.dtype == "auto" else server_args.dtype)
    with bad_shapes_as_unsupported():
        specs, cache, stock = (
            _v4_specs(model, server) if isinstance(model, V4Model) else _dsa_specs(model, server)
        )
    tokens = verified_tokens(server_args, report)
    batches = captured_batches(server_args, tokens) or default_graph_sizes(
        max_requests(server_args)
    )
    races = sparse_races(specs, "vllm", stock, max(batches), tokens)
    find_races = partial(_indexer_races, model, server, max(batches), tokens)
    indexer_routes = route_sparse(
        specs, races, server, report, cache=cache, batches=batches, tokens=tokens,
        route_indexer=partial(predict_indexer, find_races, server, batches, tokens),
    )  # fmt: skip
    if isinstance(model, V41Model):
        report.warnings.append("only V4.1's attention is ours: its indexer and block stay stock")
    check_indexer_overrides(indexer_routes.ours, server, report)


def _v4_specs(model: V4Model, server: ServerConfig) -> Attention:
    server_args, sm, v41 = server.server_args, server.gpu.architecture, isinstance(model, V41Model)
    if v41 and not has_v41():
        raise BadInput("this vLLM cannot load DeepSeek-V4.1: use 0.35 or later")
    fp8_names = ("fp8",) if v41 else FP8_CACHES
    require_v4_cache(server_args.kv_cache_dtype, packed=("auto", PACKED_FP8, *fp8_names))
    specs = model.specs(server_args.tensor_parallel_size, server_args.max_model_len)
    return Attention(specs, V4_CACHE, vllm_v41_kernel(sm) if v41 else v4_kernel("vllm", sm, {}))


def _dsa_specs(model: DsaModel, server: ServerConfig) -> Attention:
    server_args, checkpoint = server.server_args, server.checkpoint
    # A preset names no architecture.
    architecture, *_ = checkpoint.config.architectures or DSA_ARCHITECTURES
    require_dsa_mode(architecture, server_args.attention_config)
    dtype = server_args.kv_cache_dtype
    # An MLA layer heeds ModelOpt's request for an FP8 cache, but not that of compressed-tensors.
    method = checkpoint.quantisation and checkpoint.quantisation.quant_method
    if dtype == "auto" and checkpoint.fp8_cache and method != "compressed-tensors":
        dtype = "fp8_e4m3"
    backend = _dsa_backend(server, dtype)
    fp8 = has_fp8_rows(backend, PACKED_FP8 if dtype in PACKED_BY.get(backend, ()) else dtype)
    rows = f"DSA's {'FP8' if fp8 else 'bf16'} rows, within {backend}"
    specs = model.specs(server_args.tensor_parallel_size, fp8)
    return Attention(specs, rows, dsa_kernel(backend, specs[0].layout, model.model_type))


def _dsa_backend(server: ServerConfig, dtype: str) -> str:
    """Return the backend that vLLM would choose for a DSA model whose KV cache is in `dtype`."""
    if named := named_backend(server.server_args, "mla_attention"):
        return named
    if server.gpu.architecture != SM90:
        return FLASHINFER_SM120
    if dtype == "fp8_e4m3":
        raise Unsupported(
            f"on sm90, vLLM does not store a KV cache in {dtype} as {PACKED_FP8}: "
            "use --kv-cache-dtype fp8"
        )
    return FLASH_ATTN if dtype in BF16_CACHES else FLASHMLA


def _indexer_races(
    model: SparseModel, server: ServerConfig, requests: int, tokens: int
) -> list[IndexerRace]:
    if isinstance(model, V41Model):
        keep_v41s_indexer()
    if isinstance(model, V4Model) and model.index_ratio not in model.compress_ratios:
        return []
    server_args = server.server_args
    return served_indexers(
        model.indexer(), tokens, server.gpu.architecture,
        attention_config=server_args.attention_config, speculation=speculative_config(server_args),
        graph_mode=str(server_args.compilation_config.get("cudagraph_mode")).upper(),
        requests=requests, context_limit=server_args.max_model_len or model.max_position_embeddings,
    )  # fmt: skip
