"""Builds each dense step's index lists and schedules from vLLM's block table."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from sglang_wavefill.engines.common.dense import SharingReport, plan_step, report_buffers
from sglang_wavefill.engines.common.report import PlanLog, StepShape
from sglang_wavefill.engines.vllm.compat import max_decode_requests
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.dense.decoder import (
    DenseDecoder,
    DenseMetadata,
    MetadataBuffers,
    allocate_buffers,
)
from sglang_wavefill.ops.dense.params import KernelKey
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.planner.waves import ceil_div

from .dense_layers import causal_impl


def as_pages(cache: Tensor, dtype: torch.dtype) -> Tensor:
    """View vLLM's `[pages, heads, page size, row]` with tokens first. MLA's has no heads."""
    if cache.ndim not in (3, 4) or cache.stride(-1) != 1 or cache.element_size() != dtype.itemsize:
        raise Unsupported(f"the KV cache is {list(cache.shape)} in {cache.dtype}")
    return cache.view(dtype).transpose(1, -2)


def largest_graphed_batch(config: Any, tokens: int) -> int:
    """Return the most requests that a CUDA graph of this server holds, or 0 without graphs."""
    compilation = config.compilation_config
    fitting = ceil_div(compilation.max_cudagraph_capture_size or 0, tokens)
    return int(min(fitting, max_decode_requests(compilation), config.scheduler_config.max_num_seqs))


def is_uniform(common: Any, tokens: int) -> bool:
    """Return whether every request in the step has exactly so many tokens.

    Our kernel finds a request's rows by its index, so any other step is left to stock. The requests
    that pad a graph have no tokens, and come last.
    """
    if common.max_query_len != tokens or not common.num_reqs:
        return False
    if tokens == 1:
        return True
    queries = common.query_start_loc_cpu.diff()
    return bool(queries.sum() == tokens * queries.count_nonzero())


def rank_context(config: Any) -> int:
    """Return the most keys of one request that this rank holds."""
    parallel = config.parallel_config
    run, ranks = parallel.cp_kv_cache_interleave_size, parallel.decode_context_parallel_size
    return int(ceil_div(config.model_config.max_model_len, run * ranks) * run)


class MetadataBuilder:
    """Builds the metadata of each spec among `layers`, once a step.

    CUDA graphs get buffers at fixed addresses. The layers have no caches yet when this is made.
    """

    def __init__(
        self, decoder: DenseDecoder, log: PlanLog, layers: Sequence[Any], page_size: int,
        config: Any,
    ) -> None:  # fmt: skip
        self._decoder, self._log, self._page_size = decoder, log, page_size
        self._context = rank_context(config)
        self._layer_by_spec = {causal_impl(layer).key.spec: layer for layer in layers}
        self._sharing = SharingReport(decoder)
        self._compilation = config.compilation_config
        self._common: Any = None
        self._metadata: Any = object()
        self._prepared: dict[DenseSpec, tuple[Any, DenseMetadata | None]] = {}
        self._max_graph_batch = batch = largest_graphed_batch(config, decoder.specs[0].tokens)
        self._graph_buffers = {
            spec: self._allocate(spec, batch) for spec in self._layer_by_spec if batch
        }
        if batch:
            report_buffers(self._graph_buffers.values(), batch)

    def all_ours(self, batch: int) -> bool:
        return all(self._decoder.plan(batch, spec).route.ours for spec in self._layer_by_spec)

    def begin(self, common: Any, metadata: Any) -> None:
        """Record the start of a step, whose `common` is `None` unless it only decodes or verifies.

        No other code of ours runs when a graph is replayed.
        """
        self._common, self._metadata, self._prepared = common, metadata, {}
        self._sharing.note_step()

    def find(self, impl: Any, metadata: Any) -> DenseMetadata | None:
        """Return our metadata for a layer, or `None` if stock must run the step or is routed to.

        `metadata` is stock's, as the layer got it. The first layer of each spec launches the
        packing, so that a graph captures it. It launches it again if it is called again, as from a
        warm-up to the capture.
        """
        if metadata is not self._metadata or self._common is None:
            return None
        impl.reached = True
        spec = impl.key.spec
        packer, step = self._prepared.get(spec, (impl, None))
        if packer is impl:
            step = self._pack(impl.key)
            self._prepared[spec] = impl, step
        return step

    def _pack(self, key: KernelKey) -> DenseMetadata | None:
        """Launch the small kernels that make the lists and schedule, without waiting."""
        spec, common, batch = key.spec, self._common, self._common.num_reqs
        has_buffers = batch <= self._max_graph_batch
        # vLLM settles its graph mode only after it has made the builders.
        graphed = has_buffers and self._compilation.cudagraph_mode.has_full_cudagraphs()
        plan = plan_step(self._decoder, batch, spec, graphed)
        self._log.note(StepShape(batch), spec, plan)
        if not plan.route.ours:
            return None
        pages = as_pages(self._layer_by_spec[spec].kv_cache, key.cache_dtype)
        if pages.shape[1] != self._page_size:
            raise Unsupported(f"pages of {pages.shape[1]} have a table for {self._page_size}")
        if has_buffers:
            buffers = self._graph_buffers[spec]
        else:
            bounds = common.seq_lens_cpu_upper_bound
            buffers = self._allocate(spec, batch, None if bounds is None else int(bounds.sum()))
        # Only context parallelism wants a log-sum-exp. Each rank then holds a share of the keys.
        lengths = common.dcp_local_seq_lens if key.lse else common.seq_lens
        return self._decoder.prepare(
            plan, block_table=common.block_table_tensor[:batch], seq_lens=lengths[:batch],
            cache=pages, buffers=buffers.for_batch(batch),
        )  # fmt: skip

    def _allocate(
        self, spec: DenseSpec, batch: int, max_keys: int | None = None
    ) -> MetadataBuffers:
        return allocate_buffers(spec, batch, self._context, self._decoder.device, max_keys)
