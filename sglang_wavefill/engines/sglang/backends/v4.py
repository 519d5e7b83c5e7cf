"""SGLang's backend for V4 and V4.1, with our kernels in its decoding and verifying steps."""

import os
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import torch
from sglang.srt.environ import envs
from sglang.srt.layers.attention.deepseek_v4_backend import DeepseekV4AttnBackend, DSV4AttnMetadata
from sglang.srt.model_executor.runner_backend_utils.breakable_cuda_graph.context import (
    is_in_breakable_cuda_graph,
)
from torch import Tensor

from sglang_wavefill.engines.common.fallback import fall_back
from sglang_wavefill.engines.common.indexer import IndexerOperands
from sglang_wavefill.engines.common.indexer_routes import indexer_of
from sglang_wavefill.engines.common.report import BackendInfo
from sglang_wavefill.engines.common.sparse import require_served_ratios
from sglang_wavefill.engines.sglang.block.start import block_races, start_in_sglang
from sglang_wavefill.engines.sglang.compat import (
    V4_LIST_FIELDS,
    cache_layouts,
    layer_ratios,
    require_no_options,
    require_v4_hooks,
    v4_hook_method,
    window_page_size,
)
from sglang_wavefill.engines.sglang.support import is_served, require_supported_indexer
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.device import describe_gpu
from sglang_wavefill.ops.sparse.cache import SparseCache
from sglang_wavefill.ops.sparse.spec import LOW_RATIO_KINDS, v4_specs
from sglang_wavefill.planner.plan import V4_INDEX_RATIO
from sglang_wavefill.race.sparse import v4_kernel
from sglang_wavefill.settings import Settings

from .sparse import (
    IndexerHookTarget,
    SparseComponents,
    build_components,
    decoded_heads,
    device_of,
    require_supported_backend,
    with_rows,
)

HOOK_METHOD = v4_hook_method(DeepseekV4AttnBackend)
# Each names the module and the function that may score the indexer's keys.
TILELANG = "sglang.kernels.ops.attention.dsa.tilelang_kernel", "tilelang_fp8_paged_mqa_logits"
DEEPGEMM = "deep_gemm", "fp8_paged_mqa_logits"


class WavefillV4Backend(DeepseekV4AttnBackend):  # type: ignore[misc]
    def __init__(self, runner: Any, components: SparseComponents) -> None:
        super().__init__(runner)
        self._attention, self._steps, self._indexer_hook, self.settings = components
        self.decoder = components.attention.decoder

    def forward_c4_indexer(
        self, x: Tensor, q_lora: Tensor, c4_indexer: Any, forward_batch: Any, *args: Any,
        **options: Any,
    ) -> Any:  # fmt: skip
        stock = super().forward_c4_indexer
        if not (self._indexer_hook and is_served(forward_batch)):
            return stock(x, q_lora, c4_indexer, forward_batch, *args, **options)
        indexer = partial(stock, x, q_lora, c4_indexer, forward_batch, *args, **options)
        return self._indexer_hook.run(indexer, forward_batch)

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        layer: Any,
        forward_batch: Any,
        compress_ratio: int,
        save_kv_cache: bool = True,
        attn_sink: Tensor | None = None,
        **options: Any,
    ) -> Any:
        """Attend one layer, on our kernel if we serve the step. It overrides `HOOK_METHOD`."""
        if is_served(forward_batch) and len(q) > 0:
            if save_kv_cache:
                self.store_cache(layer.layer_id, k, forward_batch)
                save_kv_cache = False
            try:
                out = self._decode(q, layer, forward_batch, compress_ratio, attn_sink, options)
                if out is not None:
                    return out
            except Unsupported as error:
                fall_back(f"a decode call cannot be served: {error}", self.settings)
        stock = getattr(super(), HOOK_METHOD)
        return stock(
            q, k, v, layer, forward_batch, compress_ratio, save_kv_cache, attn_sink, **options
        )

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _decode(
        self, q: Tensor, layer: Any, forward_batch: Any, ratio: int, sinks: Tensor | None,
        options: dict[str, Any],
    ) -> Tensor | None:  # fmt: skip
        """Return the layer's output, or `None` if the plan routes its batch to stock."""
        require_no_options(options)
        if sinks is None:
            raise Unsupported("it has no sinks")
        # Heads past the real ones are uninitialised padding, and the model drops their results.
        rows, heads = len(q), layer.tp_q_head_num
        caches = self._caches(layer.layer_id, ratio, rows)
        spec = self._attention.v4_spec(heads, ratio, caches)
        plan = self._attention.plan(spec, self._steps.shape(forward_batch, rows))
        if not plan.route.ours:
            return None
        out = self._attention.run(
            plan, layer.layer_id, self.forward_metadata.core_attn_metadata, q[:, :heads], caches,
            sinks[:heads], self.softmax_scale,
        )  # fmt: skip
        if forward_batch.forward_mode.is_target_verify() and is_in_breakable_cuda_graph():
            # There the model copies the result into a buffer that has the padding too.
            return torch.nn.functional.pad(out, (0, 0, 0, q.shape[1] - heads))
        return out

    def _caches(self, layer_id: int, ratio: int, rows: int) -> list[SparseCache]:
        """Return the layer's window cache and then, if it has one, its compressed cache."""
        pool, metadata = self.token_to_kv_pool, self.forward_metadata.core_attn_metadata
        stores = {0: (pool.get_swa_key_buffer_radix(layer_id), window_page_size(pool))}
        if ratio:
            stores[ratio] = (
                pool.get_extra_key_buffer(layer_id),
                pool.get_extra_key_page_size(layer_id),
            )
        caches = []
        for key, (pages, page_size) in stores.items():
            indices, lengths = (with_rows(getattr(metadata, f), rows) for f in V4_LIST_FIELDS[key])
            caches.append(
                SparseCache(pages.view(torch.uint8), page_size, indices.flatten(1), lengths)
            )
        return caches


setattr(WavefillV4Backend, HOOK_METHOD, WavefillV4Backend.attend)


def build_v4(stock: Any, runner: Any, settings: Settings) -> tuple[Any, BackendInfo]:
    """Return our V4 backend and its description, or raise `Unsupported`."""
    require_supported_backend(stock, runner, WavefillV4Backend.__base__)
    pool = stock.token_to_kv_pool
    ratios = layer_ratios(pool)
    distinct_ratios = set(ratios.values())
    require_served_ratios(distinct_ratios - LOW_RATIO_KINDS.keys())
    require_v4_hooks(stock, DSV4AttnMetadata, distinct_ratios)
    if others_named := cache_layouts(pool) - {"v4"}:
        raise Unsupported(f"the KV cache layout is {', '.join(sorted(others_named))}, not v4")

    config, heads = runner.model_config, decoded_heads(runner)
    specs = v4_specs(heads, distinct_ratios, config.hf_text_config.index_topk, config.context_len)
    extra_pages = {pool.get_extra_key_page_size(i) for i, ratio in ratios.items() if ratio}
    page_sizes = (window_page_size(pool), *sorted(extra_pages))
    find = partial(find_indexer, stock, runner, distinct_ratios)
    gpu = describe_gpu(device_of(runner), settings.sm_count)
    components, backend_info, tuned_tables = build_components(
        stock, runner, settings, f"{heads} heads", specs, page_sizes,
        v4_kernel("sglang", gpu.architecture, os.environ), find,
        lambda gpu: block_races(runner, gpu, settings),
    )  # fmt: skip
    backend = WavefillV4Backend(runner, components)
    block = start_in_sglang(runner, gpu, settings, tuned_tables)
    return backend, replace(backend_info, block=block)


def find_indexer(stock: Any, runner: Any, ratios: set[int]) -> IndexerHookTarget | None:
    """Return the scoring function to hook, TileLang's or DeepGEMM's, if these ratios have one."""
    # Only V4.1 has these ratios, and its indexer's keys are always FP4.
    require_supported_indexer(fp4=bool(ratios & LOW_RATIO_KINDS.keys()))
    if V4_INDEX_RATIO not in ratios:
        return None
    tilelang = envs.SGLANG_OPT_USE_TILELANG_INDEXER.get()
    pytorch = envs.SGLANG_FP8_PAGED_MQA_LOGITS_TORCH.get() and not tilelang
    require_supported_indexer(fp4=stock.enable_deepseek_v4_fp4_indexer, pytorch=pytorch)
    indexer = indexer_of(runner.model_config.hf_text_config.index_n_heads, V4_INDEX_RATIO)
    module, name = TILELANG if tilelang else DEEPGEMM
    kernel = "tilelang" if tilelang else "deepgemm"
    return IndexerHookTarget(import_module(module), name, _operands, indexer, kernel)


def _operands(
    q: Tensor, pages: Tensor, weights: Tensor, lengths: Tensor, page_table: Tensor,
    _schedule: Any, columns: int, clean_logits: bool,
) -> IndexerOperands:  # fmt: skip
    """Read the arguments of SGLang's scoring call."""
    if clean_logits:
        raise Unsupported("it asks for the columns past each length to be masked")
    return IndexerOperands(q.squeeze(1), pages, weights, lengths, page_table, columns)
