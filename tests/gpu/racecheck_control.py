"""A kernel with no shared memory of its own, in which racecheck still reports a race.

Run it with `compute-sanitizer --tool racecheck python -m tests.gpu.racecheck_control`.
"""

import torch
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from sglang_wavefill.ops.common.gluon_utils import barrier


@gluon.jit
def with_barriers(out):
    for i in gl.static_range(3):
        gl.store(out + i, 1)
        barrier()


@gluon.jit
def idle(out):
    pass


@gluon.jit
def control(out):
    gl.warp_specialize([(with_barriers, (out,)), (idle, (out,))], [4], [40])


if __name__ == "__main__":
    control[(8,)](torch.zeros(3, dtype=torch.int32, device="cuda"), num_warps=4, maxnreg=128)
    torch.cuda.synchronize()
