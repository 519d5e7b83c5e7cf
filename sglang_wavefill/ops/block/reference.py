"""The fused block's pieces in float64, and seeded inputs for the check, benchmark and tests."""

from functools import partial
from itertools import zip_longest

import torch
from torch import Tensor

from .params import HyperConnectionWeights, ProjectionWeights, Weights
from .spec import HEAD_DIM, MIXES, SCALE_BLOCK, STEP, STREAMS, PieceSpec, ProjectionSpec

POSITIONS = 4_096


def piece_reference(spec: PieceSpec, weights: Weights, *inputs: Tensor) -> tuple[Tensor, ...]:
    """Return what `run_piece` does, in float64.

    It works on the CPU, so a faulty card cannot agree with itself, and no GPU memory is needed.
    """
    if isinstance(weights, ProjectionWeights):
        assert isinstance(spec, ProjectionSpec)
        return _project(spec, weights, *inputs)
    return _connect(weights, *map(_exact, inputs))


def _project(
    spec: ProjectionSpec, weights: ProjectionWeights, x: Tensor, positions: Tensor | None = None
) -> tuple[Tensor, ...]:
    x = _exact(x)
    if weights.norm_weight is not None:
        x = _rms_norm(x, weights.norm_eps) * _exact(weights.norm_weight)
    if weights.freqs is not None:
        pairs = torch.view_as_complex(x.view(len(x), -1, HEAD_DIM // 2, 2))
        turns = weights.freqs[positions].cpu()
        turns = turns if turns.is_complex() else torch.complex(*turns.chunk(2, 1))
        pairs[..., -STEP // 2 :] *= turns.conj()[:, None]

    def product(matrix: Tensor, scales: Tensor | None) -> Tensor:
        matrix = _exact(matrix)
        if scales is not None:
            matrix.unflatten(1, (-1, SCALE_BLOCK)).mul_(_row_scales(spec, scales)[..., None])
        by_group = x.view(len(x), spec.groups, -1), matrix.view(spec.groups, -1, spec.inputs)
        return torch.einsum("rgk,gnk->rgn", *by_group).flatten(1)

    return tuple(product(*each) for each in zip_longest(weights.matrices, weights.scales))


def _row_scales(spec: ProjectionSpec, scales: Tensor) -> Tensor:
    """Return the scales as `[outputs, blocks of inputs]`."""
    if scales.dtype == torch.float32:
        return _exact(scales).repeat_interleave(SCALE_BLOCK, 0)
    exponents = (scales.cpu()[..., None] >> torch.arange(0, 32, 8)) & 0xFF
    return (exponents.flatten(1)[:, : spec.inputs // SCALE_BLOCK] - 127).double().exp2()


def _connect(
    weights: HyperConnectionWeights, x: Tensor, residual: Tensor, post: Tensor, comb: Tensor
) -> tuple[Tensor, ...]:
    exact = post[:, :, None] * x[:, None] + comb.mT @ residual
    residual = exact.bfloat16().double()  # The model keeps its streams so, and reads them back.
    mixes = _rms_norm(residual.flatten(1), weights.rms_eps) @ _exact(weights.fn).T
    sizes, eps = [STREAMS, STREAMS, STREAMS**2], weights.hc_eps
    gains = _exact(weights.scale).repeat_interleave(torch.tensor(sizes))
    pre, post, comb = (mixes * gains + _exact(weights.base)).split(sizes, 1)

    comb = comb.view(-1, STREAMS, STREAMS).softmax(2) + eps
    for axis in (1, *(2, 1) * (weights.iterations - 1)):
        comb /= comb.sum(axis, keepdim=True) + eps
    mixed = ((pre.sigmoid() + eps)[:, :, None] * residual).sum(1)
    out = _rms_norm(mixed, weights.norm_eps) * _exact(weights.norm_weight)
    return exact, post.sigmoid() * weights.post_gain, comb, out


def _rms_norm(x: Tensor, eps: float) -> Tensor:
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt()


def _exact(tensor: Tensor) -> Tensor:
    return tensor.detach().cpu().double()


def random_inputs(spec: PieceSpec, weights: Weights, rows: int) -> tuple[Tensor, ...]:
    """Return seeded inputs for `run_piece`, on the weights' device."""
    generator = torch.Generator().manual_seed(rows)
    normal = partial(torch.randn, rows, generator=generator)
    if isinstance(spec, ProjectionSpec):
        assert isinstance(weights, ProjectionWeights)
        device = weights.matrices[0].device
        # Rows differ in size, so that a missing norm, or another row's, shows.
        inputs = [(normal(spec.groups * spec.inputs) * normal(1).exp()).bfloat16()]
        if weights.freqs is not None:
            inputs += [torch.randint(len(weights.freqs), (rows,), generator=generator)]
    else:
        assert isinstance(weights, HyperConnectionWeights)
        device = weights.fn.device
        inputs = [normal(spec.hidden).bfloat16(), normal(STREAMS, spec.hidden).bfloat16()]
        inputs += [2 * normal(STREAMS).sigmoid(), normal(STREAMS, STREAMS).softmax(1)]
    return tuple(each.to(device) for each in inputs)


def random_weights(spec: PieceSpec, device: torch.device | str) -> Weights:
    """Return seeded weights that keep their input's variance."""
    generator = torch.Generator(device).manual_seed(0)
    normal = partial(torch.randn, generator=generator, device=device)
    if not isinstance(spec, ProjectionSpec):
        width = STREAMS * spec.hidden
        fn, norm_weight = normal(MIXES, width) / width**0.5, 1 + normal(spec.hidden) / 4
        mixing = fn, 1 + normal(3) / 4, normal(MIXES), norm_weight.bfloat16()
        return HyperConnectionWeights(*mixing, 1e-6, 1e-6, 1e-6, post_gain=2.0, iterations=20)

    matrices, scales = [], []
    for linear in spec.linears:
        values = normal(linear.outputs, spec.inputs)
        if linear.fp8:
            blocks = normal(linear.outputs // SCALE_BLOCK, spec.inputs // SCALE_BLOCK)
            scales += [(blocks.exp() / 64 / spec.inputs**0.5).log2().round().exp2()]
            matrices += [(values * 64).to(torch.float8_e4m3fn)]
        else:
            matrices += [(values / spec.inputs**0.5).bfloat16()]
    weights = ProjectionWeights(tuple(matrices), tuple(scales))
    if spec.prologue == "norm":
        return weights._replace(norm_weight=(1 + normal(spec.inputs) / 4).bfloat16(), norm_eps=1e-6)
    if spec.prologue == "inverse_rope":
        return weights._replace(freqs=(3j * normal(POSITIONS, STEP // 2)).exp())
    return weights
