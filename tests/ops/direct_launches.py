"""Prints what each decoder hands to a kernel's launcher over several calls, without a GPU."""

import json
from dataclasses import replace
from functools import partial
from unittest import mock

import torch
import triton
from triton.compiler import CompiledKernel

from sglang_wavefill import DenseDecoder, IndexerScorer, SparseDecoder
from sglang_wavefill.ops.common.dispatch import CachingBinder
from sglang_wavefill.ops.common.kv_indices import launch_packing
from sglang_wavefill.ops.common.scheduler import schedule_size
from sglang_wavefill.ops.dense.decoder import DenseMetadata, MetadataBuffers
from sglang_wavefill.ops.dense.reference import random_params, run_arguments
from sglang_wavefill.ops.indexer import reference
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.reference import ListShape, random_problem
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import c4, run_layer
from tests.ops.dense.helpers import gqa
from tests.ops.sparse.compile_variants import AbsentGpu

H100, CPU = GPUS["h100"], torch.device("cpu")


def dense_decoder():
    key = gqa(32, 8)
    decoder = DenseDecoder(key.spec, CPU, selftest=False, gpu=H100)
    return decoder, decoder.plan(1), random_params(key, [5], CPU)


def dense_layer():
    decoder, plan, params = dense_decoder()
    assert decoder.use_gluon
    schedule = params.indptr.new_empty(schedule_size(1))
    meta = DenseMetadata(plan, MetadataBuffers(params.indptr, params.indices, schedule), None, 0)
    return params.q, lambda q: decoder.run(meta, **run_arguments(replace(params, q=q)))


def dispatches_of_eager_steps():
    """Two whole steps, whose lists differ in length as they do outside graphs."""
    decoder, plan, params = dense_decoder()
    binder, ints = CachingBinder(), params.indptr.new_zeros

    def step(q, keys):
        lists, rows = (params.indptr, ints(keys)), ints(1)
        launch_packing(ints(2, 8), rows, rows, 0, None, *lists, ints(1), binder=binder.expect(1))
        decoder.run(decoder.prepare(plan, *lists), **run_arguments(replace(params, q=q)))

    return [observe(params.q, partial(step, keys=keys))["dispatched"] for keys in (5, 6)]


def sparse_layer():
    decoder = SparseDecoder(c4(8), CPU, selftest=False, gpu=H100, overrides=Overrides(nsplit=2))
    problem = random_problem(8, [ListShape(256, 128, [5]), ListShape(64, 512, [7])], CPU)
    meta = decoder.prepare(decoder.plan(1), problem.caches)
    return problem.q, lambda q: run_layer(decoder, meta, replace(problem, q=q))


def indexer_layer():
    scorer = IndexerScorer(spec := IndexerSpec(64), CPU, selftest=False, gpu=H100)
    q, pages, weights, *keys = vars(reference.random_params(spec, [5], CPU)).values()
    meta = scorer.prepare(scorer.plan(1), *keys)
    return q, lambda q: scorer.run(meta, q, pages, weights)


def observe(q, spec):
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
        spec(q)
    return {"dispatched": dispatched, "launched": launched}


def main():
    triton.runtime.driver.set_active(AbsentGpu(90))
    report = {"eager_steps": dispatches_of_eager_steps()}
    for make in (dense_layer, sparse_layer, indexer_layer):
        q, spec = make()
        spread = q.new_zeros(*q.shape[:2], 2 * q.shape[2])[..., : q.shape[2]]
        report[make.__name__] = [observe(each, spec) for each in (q, q.clone(), spread)]
    print(json.dumps(report))


if __name__ == "__main__":
    main()
