"""Compiles each kernel's log-sum-exp form without a GPU, and prints what each needs as JSON."""

import json
import sys

import torch
import triton

from sglang_wavefill.ops.common.merge_states import launch_merge_states
from sglang_wavefill.ops.sparse.config import SplitConfig, configs_for
from sglang_wavefill.ops.sparse.spec import TOKEN_BYTES
from sglang_wavefill.planner.devices import GPUS
from tests.ops.dense import compile_variants as dense
from tests.ops.sparse import compile_variants as sparse
from tests.ops.sparse.compile_variants import AbsentGpu, describe


def main(capability):
    triton.runtime.driver.set_active(AbsentGpu(capability))
    gpu, lse = GPUS["h100" if capability == 90 else "rtx-pro-6000"], torch.empty(4, 128)
    out = torch.empty(*lse.shape, 512, dtype=torch.bfloat16)
    kernels = [describe(launch_merge_states(out, lse, out, lse, out, lse, compile_only=True))]

    for key in (dense.SAMPLE[1], dense.SAMPLE[3], *dense.SAMPLE[5:]):
        plan, (attend, merge, _) = dense.compile_only(gpu, key, lse=lse)
        planned = plan.config.resource_usage(key.spec).shared_bytes
        kernels += [describe(attend, planned_bytes=planned), describe(merge)]
    kernels.append(describe(dense.compile_only(gpu, key, use_gluon=False, lse=lse)[1][0]))

    for layout in TOKEN_BYTES:
        # The widest is nearest to the limit of shared memory, and mma16 to that of registers.
        configs = configs_for(gpu.architecture, 128, layout=layout)
        for config in (c for c in configs if c.name in ("mma16", configs[-1].name)):
            planned = config.resource_usage.shared_bytes
            kernels.append(describe(*sparse.compile_only(config, lse=lse), planned_bytes=planned))
    kernels.append(describe(*sparse.compile_only("mma16", use_gluon=False, lse=lse)))
    for split in (SplitConfig(2), SplitConfig(parts=2)):
        kernels.append(describe(sparse.compile_only("mma16", split, lse=lse)[1]))
    print(json.dumps(kernels))


if __name__ == "__main__":
    main(int(sys.argv[1]))
