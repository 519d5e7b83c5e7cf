"""Holds today's planner to the H100 timings in docs/data."""

from statistics import fmean, geometric_mean

import pytest

from sglang_wavefill.bench.results import load_results
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.planner.plan import plan_sparse
from tests.helpers import ROOT

EVEN_LENGTHS = ("flash", "pro", "context-512", "context-64k")


def planned_rows(*names):
    for name in names:
        for row in load_results(ROOT / "docs" / "data" / f"{name}.json").rows:
            yield row, plan_sparse(GPUS["h100"], row.as_layer(), row.batch)


def saved_us(row):
    return row.us["flashmla"] - row.us["wavefill"]


def test_the_published_timings_are_of_todays_plans():
    for row, plan in planned_rows("headline-c4", "headline-c128", *EVEN_LENGTHS, "one-256k"):
        assert (row.block_h, row.nsplit) == (plan.block_h, plan.nsplit), row


def test_what_loses_on_even_lengths_goes_to_stock():
    losers = [plan for row, plan in planned_rows(*EVEN_LENGTHS) if saved_us(row) < 0]
    assert losers and not any(plan.route.ours for plan in losers)


def test_one_256k_request_costs_c128_less_than_c4_gains():
    """Where both are ours. The two kinds alternate, so a step as a whole is still faster."""
    gains = {
        (row.heads, row.batch): saved_us(row) * plan.route.ours
        for row, plan in planned_rows("flash")
        if row.layer == "c4"
    }
    losses = {
        (row.heads, row.batch): -saved_us(row)
        for row, plan in planned_rows("one-256k")
        if plan.route.ours and saved_us(row) < 0
    }
    assert losses
    assert {case: loss for case, loss in losses.items() if loss > gains[case]} == {}


@pytest.mark.parametrize("heads", [8, 16])
def test_plans_are_near_the_best_of_the_sweep(heads):
    rows = [row for row, _ in planned_rows("headline-c4", "headline-c128") if row.heads == heads]
    assert geometric_mean(r.us["wavefill"] / min(t.us for t in r.sweep) for r in rows) <= 1.04
    for target in (256, 512):
        assert geometric_mean(r.fixed_target_us[target] / r.us["wavefill"] for r in rows) > 1


def test_predictions_are_near_the_timings():
    errors = [
        abs(plan.cost.total_us / row.us["wavefill"] - 1)
        for row, plan in planned_rows("flash", "pro")
    ]
    assert fmean(errors) < 0.07
