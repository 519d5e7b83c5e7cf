"""Measures dense decode: our kernels as planned, the stock ones, and the read floor."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial

import torch

from sglang_wavefill.bench.results import OURS
from sglang_wavefill.bench.runner import FIXED_TARGETS, BenchmarkRunner
from sglang_wavefill.bench.timing import LAYERS, Call, copies_for
from sglang_wavefill.errors import Unsupported
from sglang_wavefill.ops.common.kv_indices import launch_packing
from sglang_wavefill.ops.common.scheduler import schedule_size
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.ops.dense.decoder import DenseDecoder, MetadataBuffers
from sglang_wavefill.ops.dense.params import DenseParams, KernelKey
from sglang_wavefill.ops.dense.plan import DensePlan, choose_dense_route, plan_dense
from sglang_wavefill.ops.dense.reference import (
    dense_decode_reference,
    run_arguments,
    sharing_params,
    with_caches,
)
from sglang_wavefill.ops.dense.sharing.table import table_size
from sglang_wavefill.ops.dense.spec import DenseSpec
from sglang_wavefill.race.base import EngineName
from sglang_wavefill.race.dense import FLASHMLA_PAGE_SIZE, serving_of
from sglang_wavefill.settings import Settings

from .cascades import CASCADES, Attend
from .mixes import Mix
from .race import BASELINES
from .results import CASCADE_OF, DenseRow
from .step import step_of

DEEPSEEK_CONTEXT_LIMIT = 163_840


class DenseBench(BenchmarkRunner):
    """Times dense attention through the same decoder as a server's, start-up check included."""

    def __init__(
        self, settings: Settings, engines: Mapping[str, EngineName], page_size: int, e5m2: bool
    ) -> None:
        """`engines` has the stock kernels' names, each with the engine whose call is timed."""
        super().__init__(settings, [*engines])
        self.page_size, self._engines = page_size, engines
        self._fp8 = torch.float8_e5m2 if e5m2 else torch.float8_e4m3fn
        self._decoder = cache(self._build_decoder)

    def measure(self, spec: DenseSpec, mix: Mix, sweep: bool) -> DenseRow:
        key = KernelKey(spec, torch.bfloat16, self._fp8 if spec.fp8 else torch.bfloat16)
        lengths = [spec.keys_at(context) for context in mix.lengths()]
        decoder = self._decoder(key)
        plan = decoder.plan(len(lengths))
        shared = 0 if spec.window else mix.shared
        stretches = [length - shared for length in lengths] + [shared] * mix.groups
        paths = [(plan.batch + r * mix.groups // plan.batch, r) for r in range(plan.batch)]
        key_bytes = sum(stretches) * spec.kv_heads * spec.key_bytes

        @cache
        def inputs(page_size: int) -> list[DenseParams]:
            # No NaN in unused slots: a stock kernel that reads whole pages may not expect any.
            step = sharing_params(key, paths, stretches, self.device, page_size, unused=0)
            copies = [with_caches(step, torch.clone) for _ in range(copies_for(key_bytes) - 1)]
            return ([step, *copies] * LAYERS)[:LAYERS]

        def provider(name: str) -> tuple[Callable[[], float], list[Callable[[], object]]]:
            # FlashMLA takes only whole pages, which are easier to read than scattered tokens.
            page_size = FLASHMLA_PAGE_SIZE if name == "flashmla" and spec.mla else self.page_size
            layer_params = inputs(page_size)
            if name != OURS and shared % page_size:
                raise Unsupported(f"the shared prefix is not whole pages of {page_size}")
            if name in CASCADES:
                attend = CASCADES[name](layer_params[0], page_size, mix.groups, shared)
            elif name == OURS:
                attend = ours(plan)
            else:
                return _stock(name, self._engines[name], key, layer_params, page_size)
            return partial(_error, attend, layer_params[0]), [
                partial(attend, params) for params in layer_params
            ]

        step = inputs(self.page_size)[0]
        ours = partial(_prepared, decoder, step)

        told = [name for stock, name in CASCADE_OF.items() if shared and stock in self.baselines]
        timed = self.run_case(provider, key_bytes, f"{spec} at {mix.name}", told)
        schedule_words = table_size(plan.batch) if plan.sharing else schedule_size(plan.batch)
        row = DenseRow(
            layer=spec, page_size=self.page_size, mix=mix.name,
            batch=len(lengths), keys=sum(lengths),
            block_h=plan.config.block_h, parts=plan.partitions, ctas=plan.ctas,
            scratch_bytes=plan.scratch_bytes + 4 * schedule_words,
            route=choose_dense_route(self.gpu, spec, self.overrides.force_ours).name,
            schedule_us=self.time([partial(ours, plan)] * LAYERS),
            packing_us=self._packing_us(step, max(lengths)), **dict(timed),
        )  # fmt: skip
        if spec.tokens > 1 and not spec.window:
            row.one_token_us = self._one_token_us(key, inputs(self.page_size))
        for target in FIXED_TARGETS if sweep else ():
            overrides = replace(self.overrides, nsplit=None, target_ctas=target)
            attend = ours(plan_dense(self.gpu, spec, len(lengths), overrides))
            layer_params = inputs(self.page_size)
            row.fixed_target_us[target] = self.time(
                [partial(attend, params) for params in layer_params]
            )
        return row

    def _build_decoder(self, key: KernelKey) -> DenseDecoder:
        decoder = DenseDecoder(key.spec, self.device, gpu=self.gpu, overrides=self.overrides)
        decoder.check([key])
        return decoder

    def _one_token_us(self, key: KernelKey, layer_params: Sequence[DenseParams]) -> float:
        """Time our decode of the same keys, without draft tokens."""
        step, single = layer_params[0], replace(key, spec=replace(key.spec, tokens=1))
        decoder, rows = self._decoder(single), slice(step.batch)
        attend = _prepared(decoder, step, decoder.plan(step.batch))
        q, q_rope = step.q[rows], None if step.q_rope is None else step.q_rope[rows]
        singles = (replace(params, tokens=1, q=q, q_rope=q_rope) for params in layer_params)
        return self.time([partial(attend, params) for params in singles])

    def _packing_us(self, step: DenseParams, longest: int) -> float:
        """Time a server's copy of the step's index lists out of the engine's `req_to_token`."""
        lengths = step.indptr.diff().long()
        rows = torch.arange(1, len(lengths) + 1, device=self.device)
        slots = step.indices.new_zeros(len(rows) + 1, longest)
        packed = map(torch.empty_like, (step.indptr, step.indices, rows))
        return self.time([partial(launch_packing, slots, rows, lengths, 0, None, *packed)] * LAYERS)


def _stock(
    name: str, engine: EngineName, key: KernelKey, layers: Sequence[DenseParams], page_size: int
) -> tuple[Callable[[], float], list[Call]]:
    """Return a stock kernel's error and its calls, with the longest request as its limit."""
    limit = DEEPSEEK_CONTEXT_LIMIT if name == "vllm_triton" else int(layers[0].indptr.diff().max())
    step = step_of(key.spec, serving_of(key, page_size=page_size, context_limit=limit), layers)
    attend = BASELINES[engine][name](step)
    return partial(_error, lambda _: attend(step.caches[0]), layers[0]), step.calls(attend)


def _prepared(decoder: DenseDecoder, step: DenseParams, plan: DensePlan) -> Attend:
    """Prepare the step in buffers of its own, as a server does, and return each layer's call."""
    lists = step.indptr, step.indices
    buffers = MetadataBuffers(*lists, step.indptr.new_empty(table_size(plan.batch)))
    meta = decoder.prepare(plan, *lists, buffers=buffers)
    return lambda params: decoder.run(meta, **run_arguments(params))


def _error(attend: Attend, params: DenseParams) -> float:
    """Return the worst relative error of the first, middle, last and longest requests."""
    result, batch = attend(params).unflatten(0, (-1, params.tokens)), params.batch
    requests = {0, batch // 2, batch - 1, int(params.indptr.diff().argmax())}
    return max(
        relative_error(result[r], dense_decode_reference(params.requests(r, r + 1)))
        for r in requests
    )
