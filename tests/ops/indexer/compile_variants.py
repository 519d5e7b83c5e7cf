"""Compiles the indexer's tilings without a GPU, and prints what each needs as JSON."""

import json
import sys
from dataclasses import replace

import torch
import triton

from sglang_wavefill.ops.indexer.config import candidate_configs, resource_usage
from sglang_wavefill.ops.indexer.launch import launch_indexer
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.reference import random_params
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.planner.devices import GPUS
from tests.ops.sparse.compile_variants import AbsentGpu, describe


def compile_only(plan, lengths=(5,)):
    params = random_params(plan.spec, lengths, "cpu")
    out = torch.empty(len(params.q), params.max_keys)
    return launch_indexer(params, out, plan, use_gluon=True, compile_only=True)


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    gpu, kernels = GPUS["h100" if capability == 90 else "rtx-pro-6000"], []
    usual = plan_indexer(gpu, IndexerSpec(64), 1)
    plans = [replace(usual, config=t) for t in candidate_configs(IndexerSpec(64), gpu.architecture)]
    plans += [plan_indexer(gpu, IndexerSpec(*shape), 1) for shape in ((64, 3), (64, 4), (12, 5))]
    for plan in plans:
        planned = resource_usage(plan.spec, plan.config.key_block, plan.config.warps)
        kernel = compile_only(plan, [5] * 33)
        mma = "wgmma.mma_async" if capability == 90 else "mma.sync"
        fp8 = any(mma in line and "e4m3.e4m3" in line for line in kernel.asm["ptx"].splitlines())
        labels = {"planned_bytes": planned.shared_bytes, "resident": plan.config.ctas_per_sm}
        kernels.append(describe(kernel, tiling=str(plan.config), fp8=fp8, **labels))

    batches = [15], [1] * 16, [700] * 32, [1] * 33, [3] * 256, [64] * 513
    binaries = len({compile_only(usual, lengths) for lengths in batches})
    print(json.dumps({"kernels": kernels, "binaries": binaries}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
