"""Holds today's dense planner to the H100 timings in docs/data/dense."""

from statistics import fmean, geometric_mean

import pytest

from sglang_wavefill.bench.dense.results import load_dense_results
from sglang_wavefill.ops.dense.plan import choose_dense_route, plan_dense, predicted_us
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.overrides import Overrides
from tests.helpers import ROOT

pytestmark = pytest.mark.published

H100, SERVER_FILES = GPUS["h100"], ("audit", "logprobs", "throughput")
ROWS = [
    row
    for path in (ROOT / "docs" / "data" / "dense").glob("*.json")
    if not path.name.startswith(SERVER_FILES)
    for row in load_dense_results(path).rows
]


def plan_of(row):
    """Wide MLA was timed on the narrow kernel, which sm120 runs and sm90 needs a pin for."""
    narrow = row.layer.tokens == 1 and row.layer.queries > 16
    return plan_dense(H100, row.layer, row.batch, Overrides(block_h=16 if narrow else None))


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
    rows = load_dense_results(*(ROOT / "docs/data/vllm").glob("mla-*.json")).rows
    for row in rows:
        assert row.parts == plan_of(row).partitions and row.speed_up > 1
    for heads in (16, 32, 128):
        assert geometric_mean(row.speed_up for row in rows if row.layer.heads == heads) >= 2


def test_a_shape_of_the_narrow_kernel_is_ours_and_beat_the_default_on_every_mix():
    timed = [row for row in ROWS if "fa3" in row.us and row.layer.tokens == 1]
    narrow = [row for row in timed if row.layer.queries <= 16]
    assert narrow and all(row.us["wavefill"] <= row.us["fa3"] for row in narrow)
    assert all(choose_dense_route(H100, [row.layer]).ours for row in narrow)


def test_a_verify_that_is_ours_beat_stock_on_average_and_never_lost_a_tenth_to_the_default():
    specs = {row.layer for row in ROWS if row.layer.tokens > 1}
    assert specs and all(choose_dense_route(H100, [spec]).ours for spec in specs)
    for spec in specs:
        rows = [row for row in ROWS if row.layer == spec]
        assert geometric_mean(row.speed_up for row in rows) > 1
        assert min(row.us["fa3"] / row.us["wavefill"] for row in rows) > 0.9


@pytest.mark.parametrize("shape", ["32-8", "8-1", "mla-16"])
def test_a_verify_at_32k_cost_little_more_than_one_token(shape):
    rows = load_dense_results(ROOT / f"docs/data/dense/verify-{shape}.json").rows
    assert geometric_mean(row.verify_cost for row in rows) <= 1.25
    assert min(row.speed_up for row in rows) >= 0.98


def test_a_verify_on_the_one_token_kernel_cost_little_more_on_every_row():
    timed = [row for row in ROWS if row.layer.tokens > 1 and row.block_h <= 16]
    assert timed and all(row.speed_up >= 0.98 and row.verify_cost <= 1.25 for row in timed)


def test_every_shape_beat_the_triton_backend():
    timed = [(row, us) for row in ROWS for name, us in row.us.items() if "triton" in name]
    assert any(row.layer.heads == 128 for row, _ in timed)
    assert all(row.us["wavefill"] < us for row, us in timed)


def test_predictions_are_as_close_as_the_docs_say():
    misses = [abs(predicted_us(H100, plan_of(r), r.keys) / r.us["wavefill"] - 1) for r in ROWS]
    assert fmean(misses) <= 0.09 and max(misses) <= 0.35


def test_wide_mla_and_shared_prefixes_were_timed_with_todays_plans():
    files = ROOT / "docs/data/mla-wide.json", *(ROOT / "docs/data/prefixes").glob("[gm]*.json")
    rows = load_dense_results(*files).rows
    ours = [row for row in rows if choose_dense_route(GPUS["h200"], [row.layer]).ours]
    assert len(ours) == 54 and all(row.us["wavefill"] < row.us["fa3"] for row in ours)
    losing = {row.layer for row in rows if row.us["fa3"] < row.us["wavefill"]}
    assert losing == {row.layer for row in rows} - {row.layer for row in ours}
    for row in rows:
        plan = plan_dense(GPUS["h200"], row.layer, row.batch)
        assert (row.block_h, row.parts) == (plan.config.block_h, plan.partitions)
