"""Compiles the block's launches without a GPU, and prints what each needs as JSON."""

import json
import re
import subprocess
import sys
import tempfile
from unittest import mock

import triton
from triton.runtime.jit import JITFunction

from sglang_wavefill.ops.block.launch import run_piece
from sglang_wavefill.ops.block.plan import plan_block
from sglang_wavefill.ops.block.reference import random_inputs, random_weights
from sglang_wavefill.planner.devices import GPUS
from tests.ops.block.helpers import flash_pieces, with_ue8m0
from tests.ops.sparse.compile_variants import AbsentGpu, describe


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


def main(capability, kinds):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    gpu, report, seen = GPUS["h100" if capability == 90 else "rtx-pro-6000"], [], set()
    for spec in (spec for spec in flash_pieces(16) if spec.kind in kinds):
        weights = random_weights(spec, "cpu")
        if capability == 120 and getattr(spec, "fp8", False):
            weights = with_ue8m0(weights)
        for rows in (1, 3, 8, 32):
            (plan,) = plan_block(gpu, [spec], rows).pieces
            for kernel in compile_only(plan, weights):
                if kernel not in seen:
                    seen.add(kernel)
                    labels = {"kind": spec.kind, "rows": rows, "weight_bytes": spec.weight_bytes}
                    prefetched = bytes_before_wait(kernel) * plan.grid[0]
                    report.append(describe(kernel, prefetched=prefetched, **labels))
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:])
