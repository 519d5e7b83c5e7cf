import torch

from sglang_wavefill.ops.block.spec import v4_pieces


def flash_pieces(heads):
    sizes = {"hidden": 4096, "q_rank": 1024, "o_rank": 1024, "index_heads": 64}
    return v4_pieces(heads=heads, groups=heads // 8, ratios=(0, 4, 128), **sizes)


def with_ue8m0(weights):
    """Repack power-of-two scales as DeepGEMM does: a row for each output, and columns apart."""
    exponents = (weights.scales.view(torch.int32) >> 23).to(torch.uint8).repeat_interleave(128, 0)
    padded = torch.nn.functional.pad(exponents, (0, -exponents.shape[1] % 4))
    return weights._replace(scales=padded.view(torch.int32).T.contiguous().T)
