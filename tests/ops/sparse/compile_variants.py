"""Compiles every selectable variant without a GPU, and prints what each needs as JSON."""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from sglang_wavefill.ops.sparse.cache import spec_of
from sglang_wavefill.ops.sparse.config import V4_CONFIGS, LaunchConfig, SplitConfig, configs_for
from sglang_wavefill.ops.sparse.launch import (
    MERGE_CHUNKS,
    launch_balance,
    launch_sparse,
    scratch_for,
)
from sglang_wavefill.ops.sparse.reference import ListShape, random_problem
from sglang_wavefill.ops.sparse.spec import TOKEN_BYTES
from sglang_wavefill.planner.devices import ARCHITECTURES


class AbsentGpu:
    def __init__(self, capability):
        self.capability = capability

    def get_current_target(self):
        return GPUTarget("cuda", self.capability, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


def compile_only(
    config, split=None, use_gluon=True, heads=16, lists=((256, 128, [5]), (64, 512, [7])),
    dtype=torch.bfloat16, lse=None,
):  # fmt: skip
    config = V4_CONFIGS.get(config, config)
    problem = random_problem(heads, [ListShape(*s) for s in lists], "cpu", layout=config.layout)
    q, spec = problem.q.to(dtype), spec_of(problem.q, problem.caches)
    launch = LaunchConfig(config, 1, spec, len(q), split or SplitConfig())
    scratch = scratch_for(q, launch)
    arguments = (
        q,
        problem.caches,
        problem.sinks,
        problem.new_out().to(dtype),
        scratch,
        1.0,
        launch,
    )
    kernels = launch_sparse(*arguments, use_gluon, lse=lse, compile_only=True)
    if launch.split.parts:
        kernels.append(launch_balance(problem.caches, scratch.schedule, launch, compile_only=True))
    return kernels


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
    for layout in TOKEN_BYTES:
        for config in configs_for(ARCHITECTURES[f"sm{capability}"], 128, layout=layout):
            kernels.append(describe(*compile_only(config), variant=config.name, layout=layout))
        for dtype in (torch.bfloat16, torch.float32):  # The last variant's plain one is largest.
            kernels.append(describe(*compile_only(config, use_gluon=False, dtype=dtype)))
    for split in (*map(SplitConfig, MERGE_CHUNKS), SplitConfig(parts=2)):
        kernels += map(describe, compile_only("mma16", split)[1:])

    one, odd = [(1, 1, [1])], [(3, 17, [1] * 7), (2, 8192, [1] * 7)]
    binaries = {
        kernel
        for split in (
            SplitConfig(2),
            SplitConfig(4, 16),
            SplitConfig(3, one_launch=True),
            SplitConfig(parts=1),
            SplitConfig(parts=256),
        )
        for lists in (one, odd)
        for kernel in compile_only("mma16", split, lists=lists)
    }
    binaries |= {*compile_only("mma16", SplitConfig(3, whole=1), heads=64, lists=odd)}
    binaries |= {*compile_only("mma16", heads=1)}
    one_binary = len(binaries) == len({kernel.name for kernel in binaries})
    print(json.dumps({"triton": triton.__version__, "kernels": kernels, "one_binary": one_binary}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
