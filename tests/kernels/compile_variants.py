"""Compiles every selectable variant without a GPU, and prints what each needs as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from sglang_wavefill.decode.synthetic import ListShape, random_problem
from sglang_wavefill.kernels.sparse.launch import MERGE_CHUNKS, Launch, launch_sparse
from sglang_wavefill.planner.variants import BLOCK_HS


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


def compile_only(launch, heads=16, lists=((256, 128, [5]), (64, 512, [7])), dtype=torch.bfloat16):
    problem = random_problem(heads, [ListShape(*shape) for shape in lists], "cpu")
    q, scratch = problem.q.to(dtype), torch.empty(1 << 22)
    arguments = (q, problem.caches, problem.sinks, torch.empty_like(q), scratch, 1.0, launch)
    return launch_sparse(*arguments, compile_only=True)


def describe(kernel, **labels):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = re.search(r"REG:(\d+) STACK:(\d+)", subprocess.check_output(dump, text=True))
    ptx = kernel.asm["ptx"]
    return labels | {
        "name": kernel.name,
        "warps": kernel.metadata.num_warps,
        "registers": int(usage[1]),
        "spilled_bytes": int(usage[2]),
        "shared_bytes": kernel.metadata.shared,
        "copies_16_bytes": "cp.async.cg" in ptx,
        "reads_before_wait": re.search(r"(ld|cp)\S*\.global", ptx).start()
        < ptx.index("griddepcontrol.wait"),
    }


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    kernels = []
    for block_h in BLOCK_HS:
        for tuned, dtype in (
            (True, torch.bfloat16),
            (False, torch.bfloat16),
            (False, torch.float32),
        ):
            (attend,) = compile_only(Launch(tuned, block_h, 1), dtype=dtype)
            kernels.append(describe(attend, block_h=block_h))
    for chunk in MERGE_CHUNKS:
        kernels.append(describe(compile_only(Launch(True, 16, chunk))[1]))
    usual = compile_only(Launch(True, 16, 2))
    others = [
        compile_only(Launch(True, 16, 4, 16), heads=1, lists=[(1, 1, [1])]),
        compile_only(Launch(True, 16, 3), heads=64, lists=[(3, 17, [1] * 7), (2, 8192, [1] * 7)]),
    ]
    one_binary = all(a is b for other in others for a, b in zip(usual, other, strict=True))
    print(json.dumps({"triton": triton.__version__, "kernels": kernels, "one_binary": one_binary}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
