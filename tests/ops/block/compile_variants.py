"""Compiles the block's launches without a GPU, and prints what each needs as JSON."""

import json
import re
import subprocess
import sys
import tempfile
from dataclasses import replace
from functools import cache
from itertools import product
from unittest import mock

import torch
import triton
from triton.runtime.jit import JITFunction

from sglang_wavefill.ops.block.config import KernelConfig
from sglang_wavefill.ops.block.launch import run_piece
from sglang_wavefill.ops.block.plan import PiecePlan, plan_block
from sglang_wavefill.ops.block.reference import random_inputs, random_weights
from sglang_wavefill.ops.block.wins import flash_pieces
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import FORCED
from tests.ops.block.helpers import TILES, with_ue8m0
from tests.ops.sparse.compile_variants import AbsentGpu, describe

IN_VLLM = "vllm_wo_a"


def compile_only(plan, weights):
    kernels, run = [], JITFunction.run

    def compile_kernel(kernel, *arguments, **options):
        kernels.append(run(kernel, *arguments, **options | {"warmup": True}))

    with mock.patch.object(JITFunction, "run", compile_kernel):
        run_piece(plan, weights, *random_inputs(plan.spec, weights, plan.batch))
    return kernels


def machine_code(kernel):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        return subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, cubin.name], text=True)


def bytes_before_wait(kernel):
    """The assembler may move loads, so they are counted in its own output."""
    before, wait, _ = machine_code(kernel).partition("ACQBULK")  # That is the wait.
    assert wait and "STG" not in before
    sizes = {"128": 16, "64": 8, "U16": 2, "": 4}
    loads = re.findall(r"LDG\.E\.?(128|64|U16|)", before)
    return sum(sizes[size] for size in loads) * 32 * kernel.metadata.num_warps


def flash_cases(gpu):
    """One piece of each sort at 16 heads, at 64 the one that takes several waves, and vLLM's."""
    kinds = "hyper_connection", "wqkv_a", "c4_wqkv_a", "c4_wq_b", "wo_a"
    specs = [spec for spec in flash_pieces(16) if spec.kind in kinds]
    specs += [spec for spec in flash_pieces(64) if spec.kind == "wo_a"]
    wo_a = specs[-2]
    specs += [replace(wo_a, kind=IN_VLLM, linears=(replace(wo_a.linears[0], fp8=True),))]
    cases = [*product(specs, (1, 3, 8, 16, 32)), (specs[0], 64)]
    return [plan_block(gpu, [spec], rows).pieces[0] for spec, rows in cases]


def small_cases(gpu):
    return [PiecePlan(gpu, s, rows, KernelConfig(*tile), FORCED) for s, *tile, rows in TILES]


def main(capability, cases):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    gpu, report, seen = GPUS["h100" if capability == 90 else "rtx-pro-6000"], [], set()
    plans = {"flash": flash_cases(gpu), "small": small_cases(gpu), "one": small_cases(gpu)[:1]}
    weights_of = cache(random_weights)
    for plan in plans[cases]:
        spec, weights = plan.spec, weights_of(plan.spec, "cpu")
        if capability == 120 and hasattr(weights, "scales"):
            weights = with_ue8m0(weights)
        if spec.kind == IN_VLLM:
            weights = weights._replace(freqs=torch.cat([weights.freqs.real, weights.freqs.imag], 1))
        for kernel in set(compile_only(plan, weights)) - seen:
            seen.add(kernel)
            ptx = kernel.asm["ptx"]
            labels = {
                "kind": spec.kind,
                "rows": plan.batch,
                "prefetched": bytes_before_wait(kernel),
                "weights_per_cta": spec.weight_bytes // plan.grid[0],
                "waits": ptx.count("griddepcontrol.wait"),
                "starts_next": ptx.count("launch_dependents"),
            }
            report.append(describe(kernel, **labels))
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2])
