"""Prints what each decoder hands to a kernel's launcher over several calls, without a GPU."""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

from sglang_wavefill.ops.common.dispatch import CachingBinder
from sglang_wavefill.ops.common.kv_indices import launch_packing
from sglang_wavefill.ops.common.scheduler import table_size
from sglang_wavefill.ops.dense import api as dense
from sglang_wavefill.ops.dense.reference import random_call
from sglang_wavefill.ops.indexer import api as scorer
from sglang_wavefill.ops.indexer import reference as synthetic
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse import api as sparse
from sglang_wavefill.ops.sparse.reference import ListShape, random_problem
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import NO_OVERRIDES, Overrides
from tests.helpers import c4
from tests.ops.dense.helpers import gqa
from tests.ops.sparse.compile_variants import AbsentGpu

H100, CPU = GPUS["h100"], torch.device("cpu")


def dense_decoder():
    kind = gqa(32, 8)
    with mock.patch.object(dense, "check_kind"):
        decoder = dense.DenseDecoder(H100, CPU, [kind], NO_OVERRIDES)
    return decoder, decoder.plan(kind.layer, 1), random_call(kind, [5], CPU)


def dense_layer():
    decoder, plan, call = dense_decoder()
    table = call.indptr.new_empty(table_size(1))
    schedule = dense.Schedule(plan, dense.launch_of(plan, tuned=True), table)
    return call.q, lambda q: decoder.decode(schedule, replace(call, q=q))


def dispatches_of_eager_steps():
    """Two whole steps, whose lists differ in length as they do outside graphs."""
    decoder, plan, call = dense_decoder()
    binder, ints = CachingBinder(), call.indptr.new_zeros

    def step(q, keys):
        lists, rows, table = (call.indptr, ints(keys)), ints(1), ints(table_size(1))
        launch_packing(ints(2, 8), rows, rows, 0, None, *lists, ints(1), binder=binder.expect(1))
        schedule = decoder.schedule(decoder.plan(plan.layer, 1), call.indptr, keys, table)
        decoder.decode(schedule, replace(call, q=q, indices=lists[1]))

    return [observe(call.q, partial(step, keys=keys))["dispatched"] for keys in (5, 6)]


def sparse_layer():
    with mock.patch.object(sparse, "check_variants", lambda variants, **_: (variants, 0)):
        decoder = sparse.SparseDecoder(H100, CPU, 8, (256, 64), Overrides(nsplit=2))
    problem = random_problem(8, [ListShape(256, 128, [5]), ListShape(64, 512, [7])], CPU)
    grid = decoder.plan(c4(8), 1).grid
    return problem.q, lambda q: decoder.decode(grid, q, problem.caches, problem.sinks, 1.0, True)


def indexer_layer():
    indexer = IndexerSpec(64)
    with mock.patch.object(scorer, "check_plan", return_value=0):
        decoder = scorer.IndexerScorer(H100, CPU, [indexer], NO_OVERRIDES)
    q, *rest = vars(synthetic.random_call(indexer, [5], CPU)).values()
    return q, lambda q: decoder.logits(decoder.plan(indexer, 1), q, *rest, 64)


def observe(q, layer):
    """The kernels that Triton dispatched, and all that the launcher got, in one call."""
    launched, dispatched, dispatch = [], [], triton.JITFunction.run

    def described(value):
        if isinstance(value, torch.Tensor):
            return "q" if value.data_ptr() == q.data_ptr() else f"{value.dtype}{value.shape}"
        return [*map(described, value)] if isinstance(value, tuple) else str(value)

    def launcher(binary):
        return lambda *given: launched.append([binary.hash, described(given[:3] + given[9:])])

    def counted(kernel, *arguments, **options):
        dispatched.append(kernel.__name__)
        return dispatch(kernel, *arguments, **options)

    with (
        mock.patch.multiple(CompiledKernel, run=property(launcher), _init_handles=mock.DEFAULT),
        mock.patch.object(triton.JITFunction, "run", counted),
    ):
        layer(q)
    return {"dispatched": dispatched, "launched": launched}


def main():
    triton.runtime.driver.set_active(AbsentGpu(90))
    report = {"eager_steps": dispatches_of_eager_steps()}
    for make in (dense_layer, sparse_layer, indexer_layer):
        q, layer = make()
        spread = q.new_zeros(*q.shape[:2], 2 * q.shape[2])[..., : q.shape[2]]
        report[make.__name__] = [observe(each, layer) for each in (q, q.clone(), spread)]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
