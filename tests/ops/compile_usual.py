"""Compiles one usual launch of each operation without a GPU, and prints its needs as JSON."""

import json
import sys

import triton

from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.config import configs_for
from sglang_wavefill.planner.devices import GPUS
from tests.ops.dense import compile_variants as dense
from tests.ops.indexer import compile_variants as indexer
from tests.ops.sparse import compile_variants as sparse


def main(capability):
    triton.runtime.driver.set_active(sparse.AbsentGpu(capability))
    gpu = GPUS["h100" if capability == 90 else "rtx-pro-6000"]
    kernels = {
        "sparse": sparse.compile_only(configs_for(gpu.architecture, 16)[-1])[0],
        "dense": dense.compile_only(gpu, dense.SAMPLE[0])[1][0],
        "indexer": indexer.compile_only(plan_indexer(gpu, IndexerSpec(64), 1)),
    }
    print(json.dumps({name: sparse.describe(kernel) for name, kernel in kernels.items()}))


if __name__ == "__main__":
    main(int(sys.argv[1]))
