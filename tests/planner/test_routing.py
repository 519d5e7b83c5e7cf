from dataclasses import replace

import pytest

from sglang_wavefill.ops.sparse.plan import choose_route
from sglang_wavefill.ops.sparse.spec import SparseSpec, dsa_spec
from sglang_wavefill.planner.devices import GPUS
from tests.helpers import c4

H100 = GPUS["h100"]


@pytest.mark.parametrize(
    "gpu", [GPUS["rtx-pro-6000"], GPUS["gb10"], GPUS["h100-pcie"], replace(H100, sms=66)], ids=str
)
def test_an_unmeasured_gpu_keeps_stock_from_32_heads(gpu):
    few, many = (choose_route(gpu, c4(heads), 1) for heads in (31, 32))
    assert (few.name, many.name) == ("ours", "stock")
    assert "unmeasured" in few.reason and "unmeasured" in many.reason


def test_dsas_bf16_rows_have_limits_and_a_baseline_of_their_own():
    bf16, fp8 = (dsa_spec(32, 2_048, fp8=each) for each in (False, True))
    small, large = (choose_route(H100, bf16, batch) for batch in (112, 113))
    assert (small.name, large.name) == ("ours", "stock") and "FlashAttention" in large.reason
    assert choose_route(H100, fp8, 113).ours


def test_heads_between_two_measured_counts_follow_the_larger():
    assert [choose_route(H100, SparseSpec(heads, 128), 256).ours for heads in (32, 33)] == [
        True,
        False,
    ]
    assert [choose_route(H100, c4(heads), 64).ours for heads in (64, 65)] == [True, False]


@pytest.mark.parametrize("gpu", [H100, GPUS["rtx-pro-6000"]], ids=str)
def test_route_ours_overrides_stock(gpu):
    assert not choose_route(gpu, c4(128), 128).ours
    assert choose_route(gpu, c4(128), 128, force_ours=True).ours
