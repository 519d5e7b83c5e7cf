"""A piece's weights, as the engine stores them, and the check that our kernels can read them."""

from itertools import zip_longest
from typing import NamedTuple

import torch
from torch import Tensor

from sglang_wavefill.errors import InvalidArgument
from sglang_wavefill.ops.common.validate import expect_tensor
from sglang_wavefill.planner.waves import ceil_div

from .spec import MIXES, SCALE_BLOCK, STEP, STREAMS, HyperConnectionSpec, ProjectionSpec


class ProjectionWeights(NamedTuple):
    matrices: tuple[Tensor, ...]
    """Each linear layer's `[outputs, inputs]`."""
    scales: tuple[Tensor, ...] = ()
    """Each FP8 matrix's: a float32 for each block, or UE8M0 as DeepGEMM packs it in int32."""
    norm_weight: Tensor | None = None
    norm_eps: float = 0.0
    freqs: Tensor | None = None
    """RoPE's rotations, as complex64 `[positions, 32]`, or as 32 float32 cosines and 32 sines."""

    def expect(self, spec: ProjectionSpec, device: torch.device) -> None:
        """Raise `InvalidArgument` unless these are the weights of `spec`, on `device`."""
        for linear, matrix, scales in zip_longest(spec.linears, self.matrices, self.scales):
            dtype = torch.float8_e4m3fn if linear.fp8 else torch.bfloat16
            shape = linear.outputs, spec.inputs
            expect_dense(f"{linear.name}'s weight", matrix, dtype, shape, device)
            if linear.fp8:
                blocks, dtypes = spec.inputs // SCALE_BLOCK, (torch.float32, torch.int32)
                shape = linear.outputs // SCALE_BLOCK, blocks
                if scales is not None and scales.dtype == torch.int32:
                    shape = linear.outputs, ceil_div(blocks, 4)
                name = f"{linear.name}'s scales"
                expect_tensor(name, scales, dtypes, shape, device, any_strides=True)
        if spec.prologue == "norm":
            name = f"{spec.kind}'s norm weight"
            expect_dense(name, self.norm_weight, torch.bfloat16, (spec.inputs,), device)
        if spec.prologue == "inverse_rope":
            paired = self.freqs is not None and self.freqs.is_complex()
            dtype, width = (torch.complex64, STEP // 2) if paired else (torch.float32, STEP)
            expect_dense("freqs", self.freqs, dtype, ("positions", width), device)


class HyperConnectionWeights(NamedTuple):
    """The weights of the sublayer that is about to run."""

    fn: Tensor
    """It maps the four streams to the mixes: 4 for pre, 4 for post and 16 for comb."""
    scale: Tensor
    base: Tensor
    norm_weight: Tensor
    rms_eps: float
    hc_eps: float
    norm_eps: float
    post_gain: float
    iterations: int
    """The rounds of Sinkhorn's normalisation."""

    def expect(self, spec: HyperConnectionSpec, device: torch.device) -> None:
        """Raise `InvalidArgument` unless these are the weights of `spec`, on `device`."""
        shapes = {"fn": (MIXES, STREAMS * spec.hidden), "scale": (3,), "base": (MIXES,)}
        for name, shape in shapes.items():
            tensor = getattr(self, name)
            expect_dense(f"the hyper-connection's {name}", tensor, torch.float32, shape, device)
        name = "the hyper-connection's norm weight"
        expect_dense(name, self.norm_weight, torch.bfloat16, (spec.hidden,), device)


Weights = ProjectionWeights | HyperConnectionWeights


def expect_dense(
    name: str, tensor: Tensor | None, dtype: torch.dtype, shape: tuple[int | str, ...],
    device: torch.device,
) -> None:  # fmt: skip
    """Raise `InvalidArgument` unless the tensor is as described, and contiguous."""
    if not expect_tensor(name, tensor, (dtype,), shape, device).is_contiguous():
        raise InvalidArgument(f"{name} must be contiguous")
