"""Compiles the dense variants without a GPU, and prints what each needs as JSON."""

import json
import sys
from dataclasses import replace
from functools import partial
from itertools import product

import torch
import triton

from sglang_wavefill.ops.common.kv_indices import Paging, launch_packing, launch_page_packing
from sglang_wavefill.ops.common.scheduler import launch_schedule
from sglang_wavefill.ops.dense.launch import launch_dense
from sglang_wavefill.ops.dense.plan import plan_dense
from sglang_wavefill.ops.dense.reference import random_params
from sglang_wavefill.ops.dense.sharing.launch import launch_search
from sglang_wavefill.ops.dense.sharing.table import table_size
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from tests.ops.sparse.compile_variants import AbsentGpu, describe

from .helpers import E4M3, E5M2, FP16, drafting, gqa, mla

DIMS = [(64, 64), (80, 80), (96, 96), (128, 128), (192, 128), (192, 192), (256, 256), (512, 512)]
# Each head tile and cache width, at each dim that a plan's tiling depends on.
EVERY_CONFIG = [
    *(gqa(h, 1, *dims, cache=cache) for h, dims, cache in product((8, 16), DIMS, (None, E4M3))),
    *(gqa(h, 2, 64, cache=cache) for h, cache in product((16, 32), (None, E4M3))),
    *(gqa(32, 1, *dims, cache=E4M3) for dims in ((128, 128), (192, 128))),
    *(mla(heads, cache=cache) for heads, cache in product((8, 16, 128), (None, E4M3))),
]
SAMPLE = [
    gqa(32, 8),
    gqa(16, 1, 256, dtype=FP16, cache=E5M2, capped=True, sinks_dtype=FP16, live_scales=True),
    mla(),
    mla(cache=E4M3),
    drafting(gqa(32, 8), 4, window=128),
    drafting(gqa(8, 1, sinks_dtype=FP16), 4),
    drafting(mla(), 4),
    drafting(gqa(8, 1, 256, cache=E4M3), 4),
]
UNSHARED = Overrides(share_prefixes=False)
SHARING = [*SAMPLE[:4], mla(32)]


def compile_only(
    gpu, key, lengths=(5,), use_gluon=True, index=torch.int32, lse=None, overrides=UNSHARED
):
    params = random_params(key, lengths, "cpu")
    plan = plan_dense(gpu, key.spec, len(lengths), overrides)
    params = replace(params, indices=params.indices.to(index))
    table = params.indptr.new_empty(table_size(len(lengths)))
    buffers = params.q.new_empty(params.out_shape), table, torch.empty(1 << 26, dtype=torch.uint8)
    kernels = [
        *launch_dense(params, *buffers, plan, use_gluon, lse=lse, compile_only=True),
        launch_schedule(params.indptr, len(params.indices), table, plan, compile_only=True),
    ]
    if plan.sharing:
        lists = params.indptr, params.indices, table, torch.zeros(2, dtype=torch.int64)
        kernels += launch_search(*lists, plan.sharing, params.tokens, 4, compile_only=True)
    return plan, kernels


def main(capability, extent):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    gpu, kernels = GPUS["h100" if capability == 90 else "rtx-pro-6000"], []
    for key in SAMPLE + (EVERY_CONFIG if extent == "all" else []):
        index = torch.int64 if key.capped else torch.int32  # A server's are int32.
        plan, compiled = compile_only(gpu, key, index=index)
        planned = plan.config.resource_usage(key.spec).shared_bytes
        kernels += [describe(k, shape=str(key.spec), planned_bytes=planned) for k in compiled]
    for key in SAMPLE[1:3]:
        kernels.append(describe(compile_only(gpu, key, use_gluon=False)[1][0]))
    for key in SHARING + (EVERY_CONFIG if extent == "all" else []):
        plan, compiled = compile_only(gpu, key, (5, 5), overrides=Overrides(share_prefixes=True))
        planned = plan.sharing and plan.sharing.config.resource_usage(key.spec).shared_bytes
        new = (k for k in compiled if k.name != "dense_mma" and plan.sharing)
        kernels += [describe(k, shape=str(key.spec), planned_bytes=planned) for k in new]
    ints = torch.zeros(4, 4, dtype=torch.int32)
    lists = ints[0], ints[0], ints[0].long()
    packing = launch_packing(ints, ints[0], ints[0], 9, ints[0], *lists, compile_only=True)
    paged = launch_page_packing(ints, ints[0], 9, Paging(16, 16, 1), *lists[:2], compile_only=True)
    kernels += map(describe, (*packing, *paged))

    launches = partial(compile_only, gpu, SAMPLE[0], overrides=Overrides(share_prefixes=True))
    usual = launches([5, 5])[1]
    others = (launches(lengths)[1] for lengths in ([15] * 2, [1] * 16, [3] * 300))
    alone = zip(launches([5])[1], compile_only(gpu, SAMPLE[0], [1] * 16)[1], strict=True)
    one_binary = all(a is b for other in others for a, b in zip(usual, other, strict=True))
    one_binary &= all(a is b for a, b in alone)
    print(json.dumps({"kernels": kernels, "one_binary": one_binary}))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
