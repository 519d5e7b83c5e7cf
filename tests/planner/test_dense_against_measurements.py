"""Holds today's dense planner to the timings in docs/data/dense."""

from dataclasses import replace
from statistics import fmean, geometric_mean

import pytest

from sglang_wavefill.bench.dense.results import load_dense_results
from sglang_wavefill.ops.dense.plan import choose_dense_route, plan_dense, predicted_us
from sglang_wavefill.planner.devices import GPUS, SM120
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import ROOT

pytestmark = pytest.mark.published

H100, SERVER_FILES = GPUS["h100"], ("audit", "logprobs", "throughput")


def rows_in(pattern):
    paths = (p for p in (ROOT / "docs/data").glob(pattern) if not p.name.startswith(SERVER_FILES))
    return [row for path in paths for row in load_dense_results(path).rows]


# The H200 has as many SMs, and so the same plans.
AS_SM120 = rows_in("dense/sm120-*.json") + rows_in("vllm/sm120-*.json")
NARROW_MLA = rows_in("dense/mla-other-heads.json")  # The docs use its rows past 16 heads.
ROWS = [row for row in rows_in("dense/*.json") if row not in AS_SM120 + NARROW_MLA]


def plan_of(row, gpu=H100, block_h=None):
    return plan_dense(gpu, row.layer, row.batch, Overrides(block_h=block_h))


def test_the_published_timings_are_of_todays_plans():
    assert len(ROWS) > 100
    for row in ROWS:
        plan = plan_of(row)
        assert (row.block_h, row.parts, row.ctas) == (
            plan.config.block_h,
            plan.partitions,
            plan.ctas,
        )


def test_mla_beat_vllms_triton_kernel_at_every_head_count_with_todays_plans():
    rows = rows_in("vllm/mla-*.json")
    for row in rows:
        assert row.parts == plan_of(row, block_h=16).partitions and row.speed_up > 1
    for heads in (16, 32, 128):
        assert geometric_mean(row.speed_up for row in rows if row.layer.heads == heads) >= 2


def test_a_shape_of_the_narrow_kernel_is_ours_and_beat_the_default_on_every_mix():
    timed = [row for row in ROWS if "fa3" in row.us and row.layer.tokens == 1]
    narrow = [row for row in timed if row.layer.queries <= 16]
    assert narrow and all(row.us["wavefill"] <= row.us["fa3"] for row in narrow)
    assert all(choose_dense_route(H100, row.layer).ours for row in narrow)


def test_a_verify_that_is_ours_beat_stock_on_average_and_never_lost_a_tenth_to_the_default():
    raced = {row.layer for row in ROWS if row.layer.tokens > 1 and "fa3" in row.us}
    ours = {spec for spec in raced if choose_dense_route(H100, spec).ours}
    assert [str(spec) for spec in raced - ours] == ["16/1x128 FP8 verify 4"]
    for spec in ours:
        rows = [row for row in ROWS if row.layer == spec]
        assert geometric_mean(row.speed_up for row in rows) > 1
        assert min(row.us["fa3"] / row.us["wavefill"] for row in rows) > 0.9


@pytest.mark.parametrize("shape", ["32-8", "8-1", "mla-16", "fp8-128", "fp8-256"])
def test_a_verify_at_32k_cost_little_more_than_one_token(shape):
    rows = load_dense_results(ROOT / f"docs/data/dense/verify-{shape}.json").rows
    assert geometric_mean(row.verify_cost for row in rows) <= 1.15
    assert min(row.speed_up for row in rows) >= 0.98


def test_a_verify_on_the_one_token_kernel_cost_little_more_on_every_row():
    timed = [row for row in ROWS if row.one_token_us and row.block_h <= 16]
    assert timed and all(row.speed_up >= 0.98 and row.verify_cost <= 1.25 for row in timed)


def test_every_shape_beat_the_triton_backend():
    wide = [row for row in NARROW_MLA if row.layer.heads > 16]
    assert all(row.parts == plan_of(row, block_h=16).partitions for row in wide)
    timed = [(row, us) for row in ROWS + wide for name, us in row.us.items() if "triton" in name]
    assert any(row.layer.heads == 128 for row, _ in timed)
    assert all(row.us["wavefill"] < us for row, us in timed)


def test_predictions_are_as_close_as_the_docs_say():
    paths = (ROOT / "docs/data/dense").glob("*.json")
    files = (load_dense_results(p) for p in paths if not p.name.startswith(SERVER_FILES))
    rows = [row for each in files if "H100" in str(each.gpu) for row in each.rows if row in ROWS]
    misses = [abs(predicted_us(H100, plan_of(r), r.keys) / r.us["wavefill"] - 1) for r in rows]
    assert fmean(misses) <= 0.09 and max(misses) <= 0.35


def test_wide_mla_and_shared_prefixes_were_timed_with_todays_plans():
    files = ROOT / "docs/data/mla-wide.json", *(ROOT / "docs/data/prefixes").glob("[gm]*.json")
    rows = load_dense_results(*files).rows
    ours = [row for row in rows if choose_dense_route(GPUS["h200"], row.layer).ours]
    assert len(ours) == 54 and all(row.us["wavefill"] < row.us["fa3"] for row in ours)
    losing = {row.layer for row in rows if row.us["fa3"] < row.us["wavefill"]}
    assert losing == {row.layer for row in rows} - {row.layer for row in ours}
    for row in rows:
        plan = plan_dense(GPUS["h200"], row.layer, row.batch)
        assert (row.block_h, row.parts) == (plan.config.block_h, plan.partitions)


def test_sm120s_kernels_were_timed_with_todays_plans_and_are_ours_only_where_they_held_up():
    gpu = replace(H100, architecture=SM120)
    for spec in {row.layer for row in AS_SM120}:
        rows = [row for row in AS_SM120 if row.layer == spec]
        for row in rows:
            plan = plan_of(row, gpu)
            assert (row.block_h, row.parts) == (plan.config.block_h, plan.partitions)
        route = choose_dense_route(gpu, spec, stock_is_triton="vllm_triton" in rows[0].us)
        assert route.ours == (min(row.speed_up for row in rows) >= 0.97)
