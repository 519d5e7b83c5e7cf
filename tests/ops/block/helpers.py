import torch

from sglang_wavefill.ops.block.spec import HyperConnectionSpec, Linear, ProjectionSpec

# With 1,536 inputs, a warp's run ends within a block of scales.
FP8 = ProjectionSpec("fp8", 1_536, (Linear("fp8", 256, True),))
NORMED = ProjectionSpec("normed", 1_024, (Linear("normed", 128, True),), "norm")
ROTATED = ProjectionSpec("rotated", 4_096, (Linear("rotated", 64),), "inverse_rope", groups=2)
ROTATED_FP8 = ProjectionSpec("rotated_fp8", 4_096, (Linear("fp8", 128, True),), "inverse_rope")
SHARED = ProjectionSpec(
    "shared", 512,
    (Linear("a", 128, True), Linear("b", 256, True), Linear("c", 32), Linear("d", 96, False, True)),
)  # fmt: skip
CONNECTION = HyperConnectionSpec(384)  # Neither it nor its splits are a power of two.
TILES = [
    (FP8, 64, 8, 1), (FP8, 32, 16, 9), (NORMED, 64, 8, 8), (NORMED, 16, 32, 37),
    (ROTATED, 16, 8, 3), (ROTATED, 32, 16, 20), (ROTATED_FP8, 64, 16, 16), (SHARED, 32, 8, 11),
    (CONNECTION, 64, 8, 1), (CONNECTION, 128, 16, 9), (CONNECTION, 128, 8, 11),
]  # fmt: skip


def with_ue8m0(weights):
    """Repack power-of-two scales as DeepGEMM does: a row for each output, and columns apart."""

    def packed(scales):
        exponents = (scales.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(128, 0)
        padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4))
        return padded.view(torch.int32).T.contiguous().T

    return weights._replace(scales=tuple(map(packed, weights.scales)))
