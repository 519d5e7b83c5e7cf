import torch

from sglang_wavefill.ops.block.spec import HyperConnectionSpec, ProjectionSpec, v4_pieces

# With 1,536 inputs, a warp's run ends within a block of scales.
FP8 = ProjectionSpec("fp8", 256, 1_536, fp8=True)
NORMED = ProjectionSpec("normed", 128, 1_024, True, "norm")
ROTATED = ProjectionSpec("rotated", 64, 4_096, False, "inverse_rope", groups=2)
ROTATED_FP8 = ProjectionSpec("rotated_fp8", 128, 4_096, True, "inverse_rope")
WIDE = ProjectionSpec("wide", 32, 512, False, float32=True)
CONNECTION = HyperConnectionSpec(384)  # Neither it nor its splits are a power of two.
TILES = [
    (FP8, 64, 8, 1), (FP8, 32, 16, 9), (NORMED, 64, 8, 8), (NORMED, 16, 32, 37),
    (ROTATED, 16, 8, 3), (ROTATED, 32, 16, 20), (ROTATED_FP8, 64, 16, 16), (WIDE, 16, 8, 11),
    (CONNECTION, 32, 8, 1), (CONNECTION, 64, 16, 9), (CONNECTION, 128, 8, 11),
]  # fmt: skip


def flash_pieces(heads):
    sizes = {"hidden": 4096, "q_rank": 1024, "o_rank": 1024, "index_heads": 64}
    return v4_pieces(heads=heads, groups=heads // 8, ratios=(0, 4, 128), **sizes)


def with_ue8m0(weights):
    """Repack power-of-two scales as DeepGEMM does: a row for each output, and columns apart."""
    exponents = (weights.scales.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(128, 0)
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4))
    return weights._replace(scales=padded.view(torch.int32).T.contiguous().T)
