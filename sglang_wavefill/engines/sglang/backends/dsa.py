"""SGLang's DSA backend, with our kernels in its decoding and verifying steps.

Stock stores the new token, turns the indexer's choice into slots, and calls a sub-backend. All of
them get the same slots, but only `fa3` gets q without a copy that concatenates its halves. So a
call that is ours takes that branch, whichever sub-backend was chosen, and ends in our kernel.

The indexer is a module of the model, which draft models and other backends use too. So our backend
marks the metadata of the steps that it serves, and a wrapper on the module's class reads the mark.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial, wraps
from typing import Any

import torch
from sglang.srt.layers.attention.dsa import dsa_indexer
from sglang.srt.layers.attention.dsa_backend import DeepseekSparseAttnBackend
from sglang.srt.runtime_context import get_parallel, get_spec
from torch import Tensor

from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.indexer import IndexerOperands
from sglang_wavefill.engines.common.indexer_routes import KeepStockIndexer, indexer_of
from sglang_wavefill.engines.common.report import BackendInfo
from sglang_wavefill.engines.sglang.compat import (
    backend_names,
    has_fp4_index_keys,
    has_pooled_indexer,
    has_ue8m0_scales,
    require_dsa_hooks,
    require_no_options,
)
from sglang_wavefill.engines.sglang.support import (
    is_served,
    require_dsa_mode,
    require_supported_architecture,
    require_supported_indexer,
    require_verifying_backend,
)
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.plan import SparsePlan
from sglang_wavefill.ops.sparse.spec import LATENT_DIM, ROPE_DIM, TOKEN_BYTES, dsa_spec
from sglang_wavefill.race.sparse import dsa_kernel
from sglang_wavefill.settings import Settings

from .sparse import (
    IndexerHook,
    IndexerHookTarget,
    SparseComponents,
    build_components,
    decoded_heads,
    require_supported_backend,
    with_rows,
)

# Slots are all that the lists name, so each row of the cache can be a page.
PAGE_SIZE = 1
KNOWN_OPTIONS = ("save_kv_cache", "q_rope", "k_rope", "topk_indices")
FP8_ROWS = (torch.float8_e4m3fn, TOKEN_BYTES["dsa"])
BF16_ROWS = (torch.bfloat16, LATENT_DIM + ROPE_DIM)
MARK = "_wavefill_scoring"
# This function sits above each release's choice of kernel, and its splitting of large batches.
SCORES = "deepgemm_paged_mqa_logits_split"


class WavefillDsaBackend(DeepseekSparseAttnBackend):  # type: ignore[misc]
    dsa_decode_impl: str
    _call: tuple[SparsePlan, int] | None = None
    """The plan and layer id of the call in progress, if it is ours."""

    def __init__(self, runner: Any, components: SparseComponents) -> None:
        super().__init__(runner)
        self._attention, self._steps, self._indexer_hook, self.settings = components
        self.decoder = components.attention.decoder

    def get_indexer_metadata(self, layer_id: int, forward_batch: Any) -> Any:
        metadata = super().get_indexer_metadata(layer_id, forward_batch)
        if self._indexer_hook and is_served(forward_batch):
            _mark(metadata, self._indexer_hook)
        return metadata

    def forward_decode(self, *args: Any, **options: Any) -> Any:
        return self._attend(super().forward_decode, *args, **options)

    def forward_extend(self, *args: Any, **options: Any) -> Any:
        return self._attend(super().forward_extend, *args, **options)

    def _attend(
        self, method: Callable[..., Any], q: Tensor, k: Tensor | None, v: Tensor | None, layer: Any,
        forward_batch: Any, *args: Any, **options: Any,
    ) -> Any:  # fmt: skip
        stock = partial(method, q, k, v, layer, forward_batch, *args, **options)
        if is_served(forward_batch) and len(q) > 0:
            try:
                require_no_options({n: o for n, o in options.items() if n not in KNOWN_OPTIONS})
                if (out := self._divert(stock, len(q), layer, forward_batch)) is not None:
                    return out
            except Unsupported as error:  # Storing the token again does no harm.
                fall_back(f"a decode call cannot be served: {error}", self.settings)
        return stock()

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _divert(self, stock: Callable[[], Any], rows: int, layer: Any, forward_batch: Any) -> Any:
        """Run `stock` through the `fa3` branch, or return `None` if the plan routes it to stock."""
        if layer.logit_cap > 0:
            raise Unsupported("it caps its logits")
        spec = replace(self._attention.specs[0], heads=layer.tp_q_head_num)
        plan = self._attention.plan(spec, self._steps.shape(forward_batch, rows))
        if not plan.route.ours:
            return None
        chosen = self.dsa_decode_impl
        self.dsa_decode_impl, self._call = "fa3", (plan, layer.layer_id)
        try:
            out = stock()
            if self._call:
                raise Unsupported("SGLang attended without calling `_forward_fa3`")
            return out
        finally:
            self.dsa_decode_impl, self._call = chosen, None

    def _forward_fa3(self, **operands: Any) -> Any:
        if self._call is None:
            return super()._forward_fa3(**operands)
        (plan, layer_id), self._call = self._call, None
        rows = operands["kv_cache"].flatten(1).view(torch.uint8)
        lengths = with_rows(operands["cache_seqlens"], plan.batch)
        cache = SparseCache(rows, PAGE_SIZE, operands["page_table"], lengths, "dsa")
        return self._attention.run(
            plan, layer_id, self.forward_metadata, operands["q_nope"], [cache], None,
            operands["sm_scale"], operands["q_rope"],
        )  # fmt: skip


def build_dsa(stock: Any, runner: Any, settings: Settings) -> tuple[Any, BackendInfo]:
    """Return our DSA backend and its description, or raise `Unsupported`."""
    require_supported_backend(stock, runner, WavefillDsaBackend.__base__)
    require_supported_architecture(runner.model_config.hf_config.architectures[0])
    require_dsa_hooks(stock)
    fp8 = _has_fp8_rows(stock)
    _require_supported_mode(stock, runner)

    spec = dsa_spec(decoded_heads(runner), stock.dsa_index_topk, fp8)
    description = (
        f"{spec.heads} heads of DSA on {'FP8' if fp8 else 'bf16'} rows, "
        f"in place of {stock.dsa_decode_impl}"
    )
    find = partial(find_indexer, stock, runner)
    kernel = dsa_kernel(stock.dsa_decode_impl, spec.layout)
    components, backend_info, _ = build_components(
        stock, runner, settings, description, [spec], [PAGE_SIZE], kernel, find
    )
    return WavefillDsaBackend(runner, components), backend_info


def _has_fp8_rows(stock: Any) -> bool:
    """Return whether the cache's rows are FP8 rather than bf16. Others raise `Unsupported`."""
    if (shape := (stock.kv_lora_rank, stock.qk_rope_head_dim)) != (LATENT_DIM, ROPE_DIM):
        raise Unsupported(f"its latent and RoPE dimensions are {shape}, not {LATENT_DIM, ROPE_DIM}")
    dtype, width = stock.token_to_kv_pool.dtype, stock.kv_cache_dim
    if (dtype, width) not in (FP8_ROWS, BF16_ROWS):
        raise Unsupported(
            f"the KV cache has rows of {width} {dtype} for {stock.dsa_decode_impl}, "
            "not 656-byte FP8 rows or bf16 ones"
        )
    return (dtype, width) == FP8_ROWS


def _require_supported_mode(stock: Any, runner: Any) -> None:
    sinks = (getattr(each, "learnable_sink_param", None) for each in runner.model.modules())
    require_dsa_mode(
        stock.dsa_decode_impl,
        pooled_indexer=has_pooled_indexer(stock),
        context_parallel=get_parallel().attn_dcp_size > 1,
        hisparse=stock.hisparse_coordinator is not None,
        sinks=any(each is not None for each in sinks),
        ue8m0_scales=has_ue8m0_scales(stock),
        unfused_flashinfer_top_k=(
            stock.dsa_topk_backend.is_flashinfer() and not stock.use_fused_topk
        ),
    )
    require_verifying_backend(get_spec(), *backend_names(runner))


def find_indexer(stock: Any, runner: Any) -> IndexerHookTarget:
    """Wrap the model's indexer, and return the scoring function to hook."""
    require_supported_indexer(fp4=has_fp4_index_keys(stock))
    modules = [each for each in runner.model.modules() if hasattr(each, "_get_topk_paged")]
    if {type(each) for each in modules} != {dsa_indexer.Indexer}:
        raise KeepStockIndexer("this rank's layers do not use SGLang's plain DSA indexer")
    _wrap_indexer()
    return IndexerHookTarget(
        dsa_indexer, SCORES, _operands, indexer_of(modules[0].n_heads, ratio=1)
    )


def _mark(metadata: Any, indexer_hook: IndexerHook) -> None:
    """Attach the hook to the indexer's metadata, which is frozen but new for each layer."""
    object.__setattr__(metadata, MARK, indexer_hook)


@cache
def _wrap_indexer() -> None:
    """Make SGLang's indexer class run under the hook that its metadata carries, if any."""
    stock = dsa_indexer.Indexer._get_topk_paged

    @wraps(stock)
    def top_k(
        self: Any, forward_batch: Any, layer_id: int, q: Tensor, weights: Tensor, metadata: Any
    ) -> Any:
        indexer = partial(stock, self, forward_batch, layer_id, q, weights, metadata)
        indexer_hook = getattr(metadata, MARK, None)
        return indexer_hook.run(indexer, forward_batch) if indexer_hook else indexer()

    dsa_indexer.Indexer._get_topk_paged = top_k


def _operands(
    _kernel: Callable[..., Tensor], q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor,
    page_table: Tensor, _schedule: Any, columns: int, *, q_offset: int,
) -> IndexerOperands:  # fmt: skip
    """Read the arguments of SGLang's scoring call. Rows from `q_offset` on are padding."""
    return IndexerOperands(q[:q_offset], pages, weights[:q_offset], lengths, page_table, columns)
