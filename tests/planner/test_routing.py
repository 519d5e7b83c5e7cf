from dataclasses import replace

import pytest

from sglang_wavefill.ops.indexer.plan import choose_indexer_route
from sglang_wavefill.ops.indexer.spec import IndexerSpec
from sglang_wavefill.ops.sparse.plan import choose_route
from sglang_wavefill.ops.sparse.spec import SparseSpec, dsa_spec
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import NOT_RACED
from sglang_wavefill.tables.lookup import TunedTables
from tests.helpers import c4

H100 = GPUS["h100"]


@pytest.mark.parametrize(
    "gpu", [GPUS["rtx-pro-6000"], GPUS["gb10"], GPUS["h100-pcie"], replace(H100, sms=66)], ids=str
)
def test_another_gpu_keeps_stock_until_it_has_raced(gpu):
    for choose, spec in ((choose_route, c4(16)), (choose_indexer_route, IndexerSpec(64))):
        assert choose(gpu, spec, 1) == NOT_RACED and choose(H100, spec, 1).ours
        forecast = choose(gpu, spec, 1, tuned_tables=TunedTables(awaits_race=True))
        assert forecast.ours and forecast.awaits_race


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
