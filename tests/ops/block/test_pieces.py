"""The block's kernels against float64, and its start-up check."""

import math
from dataclasses import replace

import pytest
import torch

from sglang_wavefill.errors import InvalidArgument, Unsupported
from sglang_wavefill.ops.block.config import KernelConfig
from sglang_wavefill.ops.block.launch import run_piece
from sglang_wavefill.ops.block.params import ProjectionWeights
from sglang_wavefill.ops.block.plan import PiecePlan, plan_block
from sglang_wavefill.ops.block.reference import piece_reference, random_inputs, random_weights
from sglang_wavefill.ops.block.selftest import check_piece, rms_error
from sglang_wavefill.ops.block.spec import HyperConnectionSpec, Linear, ProjectionSpec
from sglang_wavefill.ops.block.wins import flash_pieces
from sglang_wavefill.ops.common.selftest import relative_error
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import FORCED
from tests.helpers import DEVICE, assert_matches

from .helpers import CONNECTION, FP8, NORMED, ROTATED, ROTATED_FP8, TILES, with_ue8m0


def case(spec, rows=3, columns=None, tile_rows=8):
    columns = columns or (128 if spec is CONNECTION else 32)
    plan = PiecePlan(GPUS["h100"], spec, rows, KernelConfig(columns, tile_rows), FORCED)
    weights = random_weights(spec, DEVICE)
    return plan, weights, random_inputs(spec, weights, rows)


def assert_right(plan, weights, inputs):
    reference = piece_reference(plan.spec, weights, *inputs)
    results = [each.cpu() for each in run_piece(plan, weights, *inputs)]
    for result, exact in zip(results, reference, strict=True):
        assert_matches(result, exact)
    return results, reference


@pytest.mark.full(sample=5)
@pytest.mark.parametrize(
    ("spec", "columns", "tile_rows", "rows"), TILES, ids=lambda x: getattr(x, "kind", x)
)
def test_every_tile_matches_the_reference(spec, columns, tile_rows, rows):
    assert_right(*case(spec, rows, columns, tile_rows))


@pytest.mark.gpu
@pytest.mark.parametrize("rows", [1, 8, 13, 32, 64, 200])
@pytest.mark.parametrize("heads", [8, 16, 32, 64])
def test_v4_flashs_own_shapes(heads, rows):
    for plan in plan_block(GPUS["h100"], flash_pieces(heads), rows, True).ours.values():
        weights = random_weights(plan.spec, DEVICE)
        assert_right(plan, weights, random_inputs(plan.spec, weights, rows))


def test_every_fp8_value_is_widened_exactly():
    spec = ProjectionSpec("every", 512, (Linear("every", 256, fp8=True, float32=True),))
    plan, _, (x,) = case(spec, rows=1, columns=64)
    codes = torch.arange(256, dtype=torch.uint8).masked_fill(torch.arange(256) % 128 == 127, 0)
    weight = torch.zeros(256, 512, dtype=torch.uint8)
    weight[torch.arange(256), torch.arange(256)] = codes  # Each byte of a word gets its turn.
    weights = ProjectionWeights(
        (weight.view(torch.float8_e4m3fn).to(DEVICE),), (torch.ones(2, 4, device=DEVICE),)
    )
    (out,) = run_piece(plan, weights, torch.ones_like(x))
    assert torch.equal(out[0].cpu(), codes.view(torch.float8_e4m3fn).float())


@pytest.mark.parametrize("spec", [FP8, replace(FP8, inputs=512)], ids=str)
def test_ue8m0_scales_give_the_same_bits(spec):
    plan, weights, inputs = case(spec, columns=64)
    assert len(weights.scales[0].unique()) > 2
    (packed,), _ = assert_right(plan, with_ue8m0(weights), inputs)
    assert torch.equal(packed, run_piece(plan, weights, *inputs)[0].cpu())


def test_cosines_may_come_before_sines():
    plan, weights, inputs = case(ROTATED_FP8)
    apart = weights._replace(freqs=torch.cat([weights.freqs.real, weights.freqs.imag], 1))
    (result,), _ = assert_right(plan, apart, inputs)
    assert torch.equal(result, run_piece(plan, weights, *inputs)[0].cpu())


def test_scales_need_not_be_powers_of_two():
    plan, weights, inputs = case(FP8, columns=64)
    assert_right(plan, weights._replace(scales=(weights.scales[0] * 1.37,)), inputs)


@pytest.mark.parametrize("spec", [NORMED, ROTATED], ids=lambda spec: spec.kind)
def test_rows_may_be_a_slice_of_a_wider_tensor(spec):
    plan, weights, (x, *rest) = case(spec)
    wider = x.new_full((len(x) + 8, x.shape[1] + 512), math.nan)
    wider[: len(x), : x.shape[1]] = x
    assert_right(plan, weights, (wider[: len(x), : x.shape[1]], *rest))


@pytest.mark.full(sample=2)
@pytest.mark.parametrize("size", [0, 1e-12, 1e6])
@pytest.mark.parametrize("spec", [NORMED, CONNECTION], ids=lambda spec: spec.kind)
def test_rows_of_any_size(spec, size):
    plan, weights, inputs = case(spec)
    assert_right(plan, weights, [x * size if x.dtype == torch.bfloat16 else x for x in inputs])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("spec", [NORMED, ROTATED, CONNECTION], ids=lambda spec: spec.kind)
def test_a_padding_row_of_nan_changes_no_bit_of_the_others(spec):
    plan, weights, inputs = case(spec)
    clean = run_piece(plan, weights, *inputs)
    inputs[0][-1] = math.nan
    for before, after in zip(clean, run_piece(plan, weights, *inputs), strict=True):
        assert torch.equal(before[:-1], after[:-1])


def test_sharp_mixes_keep_float32s_precision():
    """A product in TF32 would be wrong here by about 1e-3."""
    plan, weights, inputs = case(CONNECTION)
    results, reference = assert_right(plan, weights._replace(scale=weights.scale * 8), inputs)
    assert rms_error(results[1:3], reference[1:3]) < 3e-4


def test_the_reference_against_a_case_worked_by_hand():
    spec = HyperConnectionSpec(128)
    weights = random_weights(spec, "cpu")
    weights = weights._replace(
        fn=weights.fn * 0, base=weights.base * 0, norm_weight=torch.full((128,), 3).bfloat16()
    )
    x, residual = torch.ones(1, 128), torch.arange(4.0)[None, :, None].expand(1, 4, 128)
    shift = torch.eye(4).roll(1, 1)[None]  # Each stream goes to the next.
    residual, post, comb, out = piece_reference(spec, weights, x, residual, x[:, :4] * 10, shift)
    assert residual[0, :, 0].tolist() == [13, 10, 11, 12]
    for result, expected in ((post, 1), (comb, 0.25), (out, 3)):
        assert relative_error(result, torch.full_like(result, expected)) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda w: w._replace(matrices=(w.matrices[0].T.contiguous().T,)),
            "weight must be contiguous",
        ),
        (
            lambda w: w._replace(matrices=(w.matrices[0].bfloat16(),)),
            "weight must be torch.float8_e4m3fn",
        ),
        (lambda w: w._replace(scales=(w.scales[0].repeat(4, 4),)), r"scales must be \[1, 8\]"),
        (lambda w: w._replace(scales=()), "scales must be a tensor"),
        (lambda w: w._replace(norm_weight=w.norm_weight.float()), "norm weight must be"),
    ],
)
def test_weights_in_another_format_are_refused(change, message):
    plan, weights, inputs = case(NORMED)
    with pytest.raises(InvalidArgument, match=message):
        run_piece(plan, change(weights), *inputs)


@pytest.mark.parametrize(
    ("stock", "failure"),
    [
        (lambda exact: exact.bfloat16(), None),
        (lambda exact: exact * 1.03, None),
        (lambda exact: exact.half(), "has an RMS error of"),
        (lambda exact: exact.flip(1), "stock's fp8 differs from ours"),
        (lambda exact: exact * math.nan, "stock's fp8 differs from ours"),
        (lambda exact: exact.missing, "stock's fp8 does not compile or launch"),
    ],
)
def test_the_check_wants_the_same_function_as_stock_and_no_more_error(stock, failure):
    plan, weights, _ = case(FP8, columns=64)

    def sequence(*inputs):
        return [stock(*piece_reference(FP8, weights, *inputs))]

    if failure:
        with pytest.raises(Unsupported, match=failure):
            check_piece(plan, weights, sequence)
    else:
        assert 1e-3 < check_piece(plan, weights, sequence) < 3e-3
