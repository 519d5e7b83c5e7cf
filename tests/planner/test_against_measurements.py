"""Holds today's planner and tables to the H100 timings in `sweeps/` and docs/data."""

from dataclasses import replace
from statistics import fmean, geometric_mean

import pytest

from sglang_wavefill.bench.indexer.results import TIE, load_indexer_results
from sglang_wavefill.bench.sparse.results import load_sparse_results
from sglang_wavefill.ops.indexer.plan import plan_indexer
from sglang_wavefill.ops.sparse.plan import plan_sparse
from sglang_wavefill.planner.devices import GPUS
from sglang_wavefill.tables.lookup import load_tables
from tests.helpers import ROOT

H100 = GPUS["h100"]
HEADLINE = ("headline-c4", "headline-c128")
UNTUNED = ("pro", "context-512", "context-64k", "one-256k", "dsa", "dsa-bf16")
CONFINED = ("sms-48", "sms-88", "sms-112")


def file_of(name):
    folder = "tests/planner/sweeps" if name in (*HEADLINE, *CONFINED, "dsa") else "docs/data"
    return ROOT / folder / f"{name}.json"


def rows_of(*names):
    return [row for name in names for row in load_sparse_results(file_of(name)).rows]


def by_the_model(row):
    return plan_sparse(replace(H100, sms=row.sms), row.as_spec(), row.batch)


def swept_us(row, variant, split):
    return {(trial.variant, trial.split): trial.us for trial in row.sweep}.get((variant, split))


def over_the_best(row):
    """The model's choice against the sweep's fastest launch, or None if the sweep lacks it."""
    launch = by_the_model(row).launch
    chosen = swept_us(row, launch.config.name, launch.split)
    return chosen and chosen / min(trial.us for trial in row.sweep)


@pytest.mark.published
def test_the_published_timings_are_of_todays_plans():
    tuned_tables = load_tables(H100, "3.6.0", None, strict=True)
    for row in rows_of(*HEADLINE, "flash", "one-1m"):
        entry = tuned_tables.find(row.as_spec(), row.batch).entry
        assert (row.variant, row.split) == (entry.variant, entry.cut), row
    for row in rows_of(*UNTUNED, *CONFINED):
        launch = by_the_model(row).launch
        assert (row.variant, row.split) == (launch.config.name, launch.split), row


@pytest.mark.published
def test_without_a_table_what_loses_goes_to_stock():
    def default_us(row):
        return row.us["fa3" if row.as_spec().layout == "dsa_bf16" else "flashmla"]

    losers = [row for row in rows_of(*UNTUNED) if default_us(row) < 0.99 * row.us["wavefill"]]
    assert losers and not any(by_the_model(row).route.ours for row in losers)


@pytest.mark.published
def test_the_indexer_as_planned_today_kept_up_with_deepgemm():
    files = (ROOT / f"docs/data/{name}.json" for name in ("indexer", "indexer-dsa"))
    rows = load_indexer_results(*files).rows
    assert len(rows) > 100
    for row in rows:
        plan = plan_indexer(H100, row.layer, row.batch)
        assert (row.tiling, row.ctas, row.route) == (plan.config, plan.ctas, plan.route.name)
        assert row.us["deepgemm"] / row.us["wavefill"] > 0.975 and row.top_k_gap["wavefill"] <= TIE


@pytest.mark.published
def test_the_indexers_verify_beat_deepgemm_on_average_and_never_lost_more_than_the_docs_say():
    rows = load_indexer_results(ROOT / "docs/data/indexer-verify.json").rows
    assert geometric_mean(row.speed_up for row in rows) > 1
    assert all(row.speed_up > 0.93 and row.top_k_gap["wavefill"] <= TIE for row in rows)


@pytest.mark.published
@pytest.mark.parametrize("heads", [8, 16, 32, 64])
def test_plans_are_near_the_best_of_the_sweep(heads):
    rows = [row for row in rows_of(*HEADLINE) if row.heads == heads]
    assert geometric_mean(r.us["wavefill"] / min(t.us for t in r.sweep) for r in rows) <= 1.04


@pytest.mark.parametrize("names", [HEADLINE, *([name] for name in CONFINED)], ids=str)
def test_the_models_choices_are_near_the_best_of_the_sweep(names):
    assert all(swept_us(row, row.variant, row.split) for row in rows_of(*names))
    # A new kind of launch has no timing yet. The check for releases, below, asks for one.
    ratios = [*filter(None, map(over_the_best, rows_of(*names)))] or [1]
    assert geometric_mean(ratios) <= 1.05
    assert max(ratios) <= 1.2


@pytest.mark.published
def test_the_sweeps_timed_each_of_the_models_choices():
    for row in rows_of(*HEADLINE, *CONFINED):
        assert over_the_best(row), row


@pytest.mark.published
@pytest.mark.parametrize("names", [HEADLINE, *([name] for name in CONFINED)], ids=str)
def test_the_plans_beat_a_fixed_target_of_ctas(names):
    rows = rows_of(*names)
    for target in (256, 512):
        assert geometric_mean(r.fixed_target_us[target] / r.us["wavefill"] for r in rows) > 1.1


@pytest.mark.published
def test_predictions_are_near_the_timings():
    errors = [abs(by_the_model(r).cost.total_us / r.us["wavefill"] - 1) for r in rows_of("pro")]
    assert fmean(errors) < 0.06
